// C calls back into Go: on the goroutine that called it, and on threads of its own.
package main

// long run_all(void);
import "C"
import (
	"fmt"
	"runtime"
)

//go:noinline
func sumTo(n int) int {
	if n == 0 {
		runtime.Gosched()
		return 0
	}
	return n + sumTo(n-1)
}

//export callback
func callback(n C.long) C.long { return C.long(sumTo(int(n))) }

func main() { fmt.Println(C.run_all()) }

// What Go programs do that a tracer could break. Usage: habits HABIT
// Each habit prints a result that must be the same with and without the tracer.
package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

var kept atomic.Value

// inner has a frame that is small enough for the shortest epilogue.
//
//go:noinline
func inner(n int) int {
	if n < 0 {
		fmt.Println(n)
	}
	return n*31 + 7
}

//go:noinline
func outer(n int) int { return inner(n) ^ inner(n+1) }

//go:noinline
func sumTo(n int) int {
	if n == 0 {
		return 0
	}
	return n + sumTo(n-1)
}

// large has the longest form of stack check, and results in every register that can hold one.
//
//go:noinline
func large(n int) (a, b, c, d, e, f, g, h, i int, x float64) {
	var table [2000]int
	table[n%len(table)] = inner(n)
	return table[n%len(table)], n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7, float64(n) / 2
}

//go:noinline
func dereference(pointer *int) int { return inner(1) + *pointer }

//go:noinline
func passOn(pointer *int) int { return dereference(pointer) + 1 }

//go:noinline
func survive(pointer *int) (result int) {
	defer func() {
		if recover() != nil {
			result = -1
		}
	}()
	return passOn(pointer)
}

//go:noinline
func quit() {
	runtime.Goexit()
	inner(0)
}

//go:noinline
func allocate(n int) int {
	kept.Store(make([]*int, 100+n%100))
	runtime.Gosched()
	return outer(n)
}

//go:noinline
func await(gate chan int) int { return inner(<-gate) }

//go:noinline
func nap(n int) int {
	time.Sleep(time.Duration(n/99) * 100 * time.Millisecond)
	return n
}

// together runs work on so many goroutines, and returns the sum of the results.
func together(count int, work func(int) int) int64 {
	var group sync.WaitGroup
	var sum int64
	for i := 0; i < count; i++ {
		group.Add(1)
		go func(i int) {
			defer group.Done()
			atomic.AddInt64(&sum, int64(work(i)))
		}(i)
	}
	group.Wait()
	return sum
}

func repeat(times int, work func(int) int) func(int) int {
	return func(int) (sum int) {
		for i := 0; i < times; i++ {
			sum += work(i)
		}
		return sum
	}
}

// churn checks its own results in tight loops, while collections preempt them, until its input ends.
func churn() int64 {
	var isOver int32
	go func() {
		fmt.Println("ready")
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			fmt.Println("done")
		}
		atomic.StoreInt32(&isOver, 1)
	}()
	return together(6, func(id int) (wrong int) {
		for n := 0; atomic.LoadInt32(&isOver) == 0; n++ {
			if outer(n) != (n*31+7)^(n*31+38) || (n%1024 == 0 && sumTo(n%700) != n%700*(n%700+1)/2) {
				wrong++
			}
			if id == 0 && n%4096 == 0 {
				runtime.GC()
				wrong += survive(nil) + 1
			}
		}
		return wrong
	})
}

var habits = map[string]func() int64{
	"collect": func() int64 { return together(20, repeat(500, allocate)) },
	"recurse": func() int64 { return together(4, func(int) int { return sumTo(4999) }) },
	"dive":    func() int64 { return int64(sumTo(99_999)) },
	"panic":   func() int64 { return together(4, repeat(250, func(int) int { return survive(nil) })) },
	"exit":    func() int64 { return together(100, func(int) int { quit(); return 1 }) },
	"nap": func() int64 {
		return together(1, repeat(500, inner)) + together(1, repeat(100, nap))
	},
	"registers": func() int64 {
		return together(2, repeat(500, func(n int) int {
			a, b, c, d, e, f, g, h, i, x := large(n)
			return a + 2*b + 3*c + 5*d + 7*e + 11*f + 13*g + 17*h + 19*i + int(4*x)
		}))
	},
	"profile": func() int64 {
		if err := pprof.StartCPUProfile(io.Discard); err != nil {
			panic(err)
		}
		defer pprof.StopCPUProfile()
		return together(5, repeat(400_000, outer))
	},
	"crowd": func() int64 {
		gate := make(chan int)
		var waiting sync.WaitGroup
		waiting.Add(100_000)
		go func() { waiting.Wait(); close(gate) }()
		return together(100_000, func(int) int { waiting.Done(); return await(gate) })
	},
	"spawn": func() int64 {
		return together(4, func(int) int {
			command := exec.Command("cat")
			command.Stdin = strings.NewReader(strings.Repeat("x", 1<<20))
			output, _ := command.Output()
			return len(output)
		})
	},
	"churn": churn,
	// For the benchmarks: the nanoseconds for 10,000 calls, and for a million cycles.
	"time":  func() int64 { return best(200, callOften) },
	"few":   func() int64 { return best(3, callOften) },
	"cycle": func() int64 { return best(200, multiply) },
}

func callOften() {
	for i := 0; i < 10_000; i++ {
		inner(i)
	}
}

var product uint64 = 3

// multiply takes a million cycles, since each multiplication takes three and needs the one before.
func multiply() {
	value := product
	for i := 0; i < 1_000_000/3; i++ {
		value *= value
	}
	product = value
}

func best(rounds int, work func()) int64 {
	shortest := time.Hour
	for round := 0; round < rounds; round++ {
		began := time.Now()
		work()
		if took := time.Since(began); took < shortest {
			shortest = took
		}
	}
	return shortest.Nanoseconds()
}

func main() {
	fmt.Println(habits[os.Args[1]]())
	// The last goroutines may still be on their way out.
	for until := time.Now().Add(5 * time.Second); runtime.NumGoroutine() > 1 && time.Now().Before(until); {
		time.Sleep(time.Millisecond)
	}
}

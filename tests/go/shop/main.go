// A web service in which each of these paths makes trouble for 300 ms. Usage: shop PORT [tls]
//
// With TRACE=FILE it runs under Go's execution tracer.
package main

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"runtime/trace"
	"sync"
	"time"
)

const slow = 300 * time.Millisecond

type node struct{ next *node }

var (
	prices    sync.RWMutex
	jobs      = make(chan chan int)
	warehouse *httptest.Server
	index     *node
)

func spin(until time.Time) (hash int) {
	for time.Now().Before(until) {
		for i := 0; i < 100_000; i++ {
			hash = hash*31 ^ i
		}
	}
	return hash
}

//go:noinline
func priceEveryBasket() int { return spin(time.Now().Add(slow)) }

func reloadPrices() {
	prices.Lock()
	defer prices.Unlock()
	time.Sleep(slow)
}

func renderReports() {
	for done := range jobs {
		done <- priceEveryBasket()
	}
}

//go:noinline
func askWarehouse() {
	reply, err := warehouse.Client().Get(warehouse.URL)
	if err != nil {
		panic(err)
	}
	_, _ = io.Copy(io.Discard, reply.Body)
	_ = reply.Body.Close()
	time.Sleep(slow / 10)
}

//go:noinline
func collectAll() {
	for until := time.Now().Add(slow); time.Now().Before(until); {
		runtime.GC()
	}
}

func handle(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/compute":
		priceEveryBasket()
	case "/hold":
		go reloadPrices()
		time.Sleep(5 * time.Millisecond)
	case "/report":
		done := make(chan int)
		jobs <- done
		<-done
	case "/timer":
		<-time.After(slow)
	case "/peer":
		askWarehouse()
	case "/crowd":
		for i := 0; i < 8*runtime.GOMAXPROCS(0); i++ {
			go priceEveryBasket()
		}
		for until := time.Now().Add(slow); time.Now().Before(until); {
			runtime.Gosched()
		}
	case "/gc":
		collectAll()
	}
	prices.RLock()
	defer prices.RUnlock()
	_, _ = io.WriteString(w, "ok")
}

func main() {
	if file, err := os.Create(os.Getenv("TRACE")); err == nil {
		_ = trace.Start(file)
	}
	for i := 0; i < 500_000; i++ {
		index = &node{index}
	}
	go renderReports()
	warehouse = httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(slow * 9 / 10) }))
	listener, err := net.Listen("tcp", "127.0.0.1:"+os.Args[1])
	if err != nil {
		panic(err)
	}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(handle)}}
	if len(os.Args) > 2 {
		server.StartTLS()
	} else {
		server.Start()
	}
	select {}
}

// A server with a coroutine for each connection, on one thread. The request for /timer is suspended for a while, and the
// others are served meanwhile. Without a port, it only resumes a generator for two seconds.
#include <arpa/inet.h>
#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <coroutine>
#include <cstdlib>
#include <cstring>
#include <vector>

using Clock = std::chrono::steady_clock;

struct Detached {
    struct promise_type {
        Detached get_return_object() { return {}; }
        std::suspend_never initial_suspend() { return {}; }
        std::suspend_never final_suspend() noexcept { return {}; }
        void return_void() {}
        void unhandled_exception() { abort(); }
    };
};

// Waits until the descriptor is readable or, without one, until the time has come.
struct Until {
    int descriptor;
    Clock::time_point time{};
    std::coroutine_handle<> waiter{};
    bool await_ready() { return false; }
    void await_suspend(std::coroutine_handle<> handle);
    void await_resume() {}
};
static std::vector<Until> waiting;
void Until::await_suspend(std::coroutine_handle<> handle) { waiting.push_back({descriptor, time, handle}); }

Detached serve(int client) {
    static const char reply[] = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";
    for (char request[256] = "";;) {
        co_await Until{client};
        if (read(client, request, sizeof request - 1) <= 0) break;
        if (strstr(request, "GET /timer")) co_await Until{-1, Clock::now() + std::chrono::milliseconds(600)};
        if (write(client, reply, sizeof reply - 1) < 0) break;
    }
    close(client);
}

Detached accept_all(int listener) {
    for (;;) {
        co_await Until{listener};
        serve(accept(listener, nullptr, nullptr));
    }
}

// Suspends at once, and leaves its handle here.
struct Yield : std::suspend_always {
    std::coroutine_handle<> *next;
    void await_suspend(std::coroutine_handle<> handle) { *next = handle; }
};

Detached count(std::coroutine_handle<> *next) {
    for (volatile long number = 0;; number = number + 1) co_await Yield{{}, next};
}

int main(int given, char **arguments) {
    if (given < 2) {
        std::coroutine_handle<> next;
        count(&next);
        for (auto end = Clock::now() + std::chrono::seconds(2); Clock::now() < end;) next.resume();
        return 0;
    }
    sockaddr_in address{AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}, {}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (sockaddr *)&address, sizeof address) || listen(listener, 16)) return 1;
    for (accept_all(listener);;) {
        std::vector<Until> all = std::move(waiting);
        std::vector<pollfd> polled;
        waiting.clear();
        for (Until &one : all) polled.push_back({one.descriptor, POLLIN, 0});
        poll(polled.data(), polled.size(), 10);
        for (size_t index = 0; index < all.size(); index++) {
            bool is_due = all[index].descriptor < 0 ? all[index].time <= Clock::now() : polled[index].revents;
            is_due ? all[index].waiter.resume() : waiting.push_back(all[index]);
        }
    }
}

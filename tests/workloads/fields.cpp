// Calls serve with a whole request, with one that lacks its client, and with none.
#include <cstddef>
#include <string>

struct text { size_t len; const char *data; };
struct client { short port; char host[16]; };
struct base { int status; };
struct request : base {
    text uri;
    const char *method;
    struct { client *from; } connection;
    std::string user;
    double weight;
    unsigned flag : 1;
};

extern "C" __attribute__((noipa)) int serve(request *r, int offset, long balance) { return r ? r->status + offset + balance : -1; }

int main() {
    client local{-80, "localhost"};
    request whole{{-404}, {5, "/cart HTTP/1.1"}, "GET", {&local}, "ada", 0.5, 1}, bare{{200}, {0, nullptr}, nullptr, {nullptr}, "", 0, 0};
    serve(&whole, -7, -5000000000);
    serve(&bare, 7, 5000000000);
    serve(nullptr, 0, -1);
}

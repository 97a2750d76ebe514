// A page loads each of its rows with a query of its own. One customer has 3,000 rows.
// True cause: thousands of quick round trips, of which none is slow.
// says: load_row
// says: network
#include "service.h"

static int store;

static void serve(int fd) {
    for (int key; take(fd, &key, sizeof key); give(fd, &key, sizeof key)) compute(60);
    exit(0);
}

API int load_row(int key) { return give(store, &key, sizeof key), take(store, &key, sizeof key); }

API int render_page(int n) {
    for (int row = n == 1800 ? 3000 : 1; row--;) load_row(row);
    return n;
}

API int handle_request(int n) {
    compute(20);
    return render_page(n) + 1;
}

int main(void) {
    int port, listener = listening(4, &port);
    pid_t server = spawn("store");
    if (!server) serve(accept(listener, NULL, NULL));
    close(listener);
    store = dial(port, 0);
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    finish(server);
    report();
}

// A request refreshes an expired token by running a helper program.
// True cause: the request waits for that child.
// says: refresh_token
// says: wait|system
#include "service.h"

API int refresh_token(int n) { return n == 1600 ? system("sleep 0.2") + 1 : 0; }

API int handle_request(int n) {
    compute(20);
    return refresh_token(n) + 1;
}

int main(void) {
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}

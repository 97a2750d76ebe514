// A proxy looks its upstream's name up again every 40 requests. It and a mock name server have their own network namespace.
// True cause: the name server loses a query now and then, so getaddrinfo blocks the request until its 1 s timeout.
// says: pick_upstream
// says: getaddrinfo
#include "service.h"
#include <net/if.h>
#include <netdb.h>
#include <nss.h>
#include <resolv.h>
#include <sys/ioctl.h>

static void name_server(int fd) {
    static const unsigned char answer[] = {0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 127, 0, 0, 1};
    for (int n = 1;; n++) {
        unsigned char packet[600];
        struct sockaddr_in from;
        socklen_t size = sizeof from;
        ssize_t length = recvfrom(fd, packet, 512, 0, (struct sockaddr *)&from, &size);
        if (length < 12 || n % 30 == 0) continue;
        packet[2] = 0x81, packet[3] = 0x80, packet[7] = 1;
        memcpy(packet + length, answer, sizeof answer);
        sendto(fd, packet, length + sizeof answer, 0, (struct sockaddr *)&from, size);
    }
}

API int pick_upstream(int n) {
    if (n % 40) return 0;
    struct addrinfo *found, hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    must(getaddrinfo("upstream.test.", NULL, &hints, &found) == 0);
    freeaddrinfo(found);
    return 1;
}

API int handle_request(int n) {
    compute(20);
    return pick_upstream(n) + 1;
}

int main(void) {
    must(unshare(CLONE_NEWNET) == 0);
    struct ifreq device = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    must(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &device) == 0);
    int port, fd = bound(SOCK_DGRAM, &port);
    pid_t server = spawn("names");
    if (!server) name_server(fd);
    __nss_configure_lookup("hosts", "dns");
    res_init();
    _res.nscount = 1, _res.nsaddr_list[0] = loopback(port), _res.retrans = 1, _res.retry = 2;
    _res.options &= ~RES_USE_EDNS0;
    for (int n = 0; n < 3000; n++, usleep(300)) TIMED(handle_request(n));
    finish(server);
    report();
}

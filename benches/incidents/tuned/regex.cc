// A sign-up service checks each address with a std::regex. A few addresses are long and have no "@".
// True cause: the pattern's nested repetition backtracks exponentially on those.
// says: check_address
// says: regex|_Executor
#include "service.h"
#include <regex>
#include <string>

static const std::regex shape("([a-z0-9]+[._]?)+@[a-z]+\\.[a-z]+");

API bool check_address(const std::string &address) { return std::regex_match(address, shape); }

API int handle_request(int n) {
    compute(20);
    return check_address(n % 1200 == 1000 ? "customersupportdepart" : "user" + std::to_string(n) + "@example.test") + 1;
}

int main() {
    for (int n = 0; n < 4000; n++, usleep(300)) TIMED(handle_request(n));
    report();
}

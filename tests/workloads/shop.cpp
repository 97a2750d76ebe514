// C++ names, and a static function that a stripped binary has no name for.
#include <cstdio>

namespace shop {
struct Basket {
    long total = 0;
    __attribute__((noipa)) long &operator[](int item) { return total += item; }
};

__attribute__((noipa)) static long price(long item) { return 3 * item; }
} // namespace shop

int main() {
    shop::Basket basket;
    for (int i = 0; i < 100; i++) basket[shop::price(i)]++;
    std::printf("%ld\n", basket.total);
}

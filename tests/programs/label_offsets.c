// Dispatches through a table of offsets between labels, to places that are also reached by falling
// through, as glibc's printf does.
// calls: accumulate 400
// may-skip: accumulate
#include <stdio.h>

static volatile int sink;

__attribute__((noinline, used)) int accumulate(int step, int sum) {
    static const int offsets[] = {0, &&second - &&first, &&third - &&first, &&last - &&first};
    goto *(&&first + offsets[step]);
first:
    sum += sink;
second:
    sum *= 3;
third:
    sum++;
last:
    return sum;
}

int main(void) {
    long total = 0;
    for (int i = 0; i < 400; i++) total += accumulate(i % 4, i);
    printf("total %ld\n", total);
}

// Rounds of inserts, lookups and a sort in SQLite's memory. Prints the best time of the later rounds. Usage: sqlite ROUNDS
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROWS = 2000 };

static sqlite3 *database;
static long calls, total;

static double now_ms(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e3 + t.tv_nsec / 1e6;
}

// What each tracer must have counted.
__attribute__((noinline, used)) void run(sqlite3_stmt *statement, long number) {
    sqlite3_bind_int64(statement, 1, number);
    while (sqlite3_step(statement) == SQLITE_ROW) total += sqlite3_column_bytes(statement, 0);
    if (sqlite3_reset(statement) != SQLITE_OK) abort();
    calls++;
}

static void repeat(const char *text, int times) {
    sqlite3_stmt *statement;
    if (sqlite3_prepare_v2(database, text, -1, &statement, NULL) != SQLITE_OK) abort();
    for (long time = 0; time < times; time++) run(statement, time * 7919 % ROWS);
    sqlite3_finalize(statement);
}

int main(int argc, char **argv) {
    int rounds = argc == 2 ? atoi(argv[1]) : 0;
    double best = 1e9;
    sqlite3_open(":memory:", &database);
    sqlite3_exec(database, "create table t (id integer primary key, word text); create index words on t (word)", NULL, NULL, NULL);
    for (int round = 0; round < rounds; round++) {
        double start = now_ms();
        repeat("begin", 1);
        repeat("insert into t values (?1, printf('%x', ?1 * 2654435761))", ROWS);
        repeat("select id from t where word = printf('%x', ?1 * 2654435761)", ROWS);
        repeat("select substr(word, 1, 2) as stem from t group by stem order by count(*), stem", 2);
        repeat("rollback", 1);
        double took = now_ms() - start;
        if (round >= rounds / 2 && took < best) best = took;
    }
    printf("{\"calls\": %ld, \"total\": %ld, \"round_ms\": %.3f}\n", calls, total, best);
}

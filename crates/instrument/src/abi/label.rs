//! How a probe tells the recorder what kind of request a read began with, without handing over any of its bytes.
//!
//! The shared memory can be read by every fork of the traced program, such as a sandboxed worker. So the probe looks
//! the request's first word up in a fixed list of verbs, and passes on only its place in the list.
//!
//! A *label* is a `u32`. Its lowest byte is a [`framing`], and above that is the verb's index in [`TABLE`] plus one, or
//! zero if the word is not in the list.

/// What the first bytes of a read look like.
pub mod framing {
    /// Nothing was read, or the buffer is not known.
    pub const NONE: u32 = 0;
    /// A line that starts with a capital letter, as in HTTP.
    pub const UPPER_CASE: u32 = 1;
    /// Anything else, of which memcached's commands start with a verb.
    pub const OTHER: u32 = 2;
    /// An array of Redis's protocol.
    pub const RESP: u32 = 3;
    /// PostgreSQL's `Query` message, or MySQL's `COM_QUERY`.
    pub const SQL: u32 = 4;
    /// PostgreSQL's `Parse` message, which gives a statement a name.
    pub const PARSE: u32 = 5;
    /// PostgreSQL's `Bind` message, which has only that name.
    pub const BIND: u32 = 6;
    /// MySQL's `COM_STMT_EXECUTE`, which has the id of a prepared statement.
    pub const EXECUTE: u32 = 7;
    /// A record of the TLS handshake.
    pub const TLS_HANDSHAKE: u32 = 8;
    /// TLS's `ChangeCipherSpec`, with which a client's last flight of the handshake begins.
    pub const TLS_FINISH: u32 = 9;
    /// MySQL's `COM_STMT_PREPARE`.
    pub const PREPARE: u32 = 10;
    /// A frame of HTTP/2 without TLS: `DATA`, `HEADERS`, `PING` or `WINDOW_UPDATE`.
    pub const HTTP2: u32 = 11;
    /// A flag on one of MySQL's framings: the bytes lack their packet's header. A server may read that by itself first.
    pub const HEADLESS: u32 = 0x80;
}

/// A probe looks at no more than this many bytes of a read.
pub const MAX_SCANNED: u32 = 160;

/// The constants of FNV-1a. A word is hashed in lower case.
pub const HASH_BASIS: u32 = 0x811c_9dc5;
pub const HASH_PRIME: u32 = 0x0100_0193;

pub const HTTP_METHODS: [&str; 9] = ["GET", "HEAD", "POST", "PUT", "DELETE", "PATCH", "OPTIONS", "CONNECT", "TRACE"];

/// After one of these, the server sends without being asked, so reads and writes no longer pair up. `PRI` opens HTTP/2.
pub const STREAM_VERBS: [&str; 9] =
    ["PRI", "SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE", "MONITOR", "SYNC", "PSYNC", "REPLCONF", "LISTEN"];

const OTHER_VERBS: &str = "\
    SELECT INSERT UPDATE MERGE REPLACE WITH BEGIN START COMMIT END ROLLBACK SAVEPOINT RELEASE CREATE ALTER DROP TRUNCATE LOCK \
    VACUUM ANALYZE EXPLAIN COPY CALL DO FETCH PREPARE EXECUTE SHOW USE NOTIFY CHECKPOINT REINDEX REFRESH DISCARD \
    SET GETS ADD APPEND PREPEND CAS INCR DECR TOUCH GAT STATS VERSION \
    DEL UNLINK EXISTS EXPIRE PEXPIRE TTL MGET MSET SETEX SETNX GETSET GETEX INCRBY KEYS SCAN SORT RENAME PING ECHO INFO AUTH \
    HELLO CLIENT CONFIG CLUSTER DEBUG SAVE BGSAVE FLUSHALL FLUSHDB MULTI EXEC WATCH WAIT EVAL EVALSHA FCALL PUBLISH \
    HGET HSET HDEL HMGET HMSET HGETALL HINCRBY HSCAN LPUSH RPUSH LPOP RPOP BLPOP BRPOP BLMOVE LRANGE LREM LTRIM LLEN \
    SADD SREM SPOP SMEMBERS SISMEMBER SINTER SUNION SSCAN ZADD ZREM ZRANGE ZRANGEBYSCORE ZSCORE ZINCRBY ZPOPMIN \
    XADD XREAD XREADGROUP XRANGE XACK";

pub fn hash(word: &str) -> u32 {
    word.bytes().fold(HASH_BASIS, |hash, letter| (hash ^ u32::from(letter | 0x20)).wrapping_mul(HASH_PRIME))
}

/// An open-addressed hash table of the verbs. The search for a word starts at the highest byte of its hash, and goes on
/// to the next empty entry.
pub static TABLE: std::sync::LazyLock<[Option<&str>; 256]> = std::sync::LazyLock::new(|| {
    let mut table = [None; 256];
    for verb in HTTP_METHODS.into_iter().chain(STREAM_VERBS).chain(OTHER_VERBS.split_whitespace()) {
        let mut index = (hash(verb) >> 24) as u8;
        while table[usize::from(index)].is_some() {
            index = index.wrapping_add(1);
        }
        table[usize::from(index)] = Some(verb);
    }
    table
});

/// The verb of a label, which may come from untrusted memory.
pub fn verb(label: u32) -> Option<&'static str> {
    *TABLE.get((label >> 8).checked_sub(1)? as usize)?
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn each_verb_has_a_hash_of_its_own_and_the_table_has_room() {
        let hashes = Vec::from_iter(TABLE.iter().flatten().map(|verb| hash(verb)));
        assert_eq!(HashSet::<&u32>::from_iter(&hashes).len(), hashes.len());
        assert!(!hashes.contains(&0) && hashes.len() < 192);
    }
}

//! Decodes the first bytes of a request, for `--request-text`.
//!
//! The bytes mostly end in the middle of a message, which the protocols' parser crates refuse. Any bytes give some text
//! or none. The credentials that a protocol has a place for are left out: HTTP's headers, Redis's `AUTH`, and the
//! messages with which a client logs in to PostgreSQL or MySQL.

use foldhash::HashMap;
use slowcall_instrument::abi::layout::wait_record::MAX_TEXT;

use super::statements::MysqlStatements;

/// The most characters of a decoded text.
const MAX_DECODED: usize = 256;
/// The most prepared statements of a connection whose text is remembered.
const MAX_STATEMENTS: usize = 256;
/// Redis's commands that can have a password among their arguments.
const WITH_PASSWORD: [&str; 5] = ["AUTH", "HELLO", "MIGRATE", "ACL", "CONFIG"];
const MYSQL_HEADER: usize = 4;
const COM_QUERY: u8 = 0x03;
const COM_STMT_PREPARE: u8 = 0x16;
const COM_STMT_EXECUTE: u8 = 0x17;

/// The text of a connection's current request.
pub struct RequestText {
    bytes: Vec<u8>,
    /// The text of each of PostgreSQL's prepared statements, by its name.
    statements: HashMap<Box<[u8]>, Box<[u8]>>,
    mysql_statements: MysqlStatements<Box<[u8]>>,
    /// The text of the statement that the current request of MySQL executes.
    executed: Option<Box<[u8]>>,
}

/// Splits the bytes at their first zero.
fn c_string(bytes: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

impl RequestText {
    /// `is_whole` says that the connection is followed from its start.
    pub fn new(is_whole: bool) -> Self {
        Self {
            bytes: Vec::new(),
            statements: HashMap::default(),
            mysql_statements: MysqlStatements::new(is_whole),
            executed: None,
        }
    }

    /// Takes the first bytes of a read. `is_first` says that a request begins with it.
    pub fn add(&mut self, read: &[u8], is_first: bool) {
        if is_first {
            self.bytes.clear();
        }
        // MySQL reads a packet's header first, and then the rest.
        let has_command = self.bytes.len() > MYSQL_HEADER;
        self.bytes.extend(read.iter().take(MAX_TEXT as usize - self.bytes.len()));
        match self.bytes[..] {
            _ if has_command => {}
            [_, _, _, 0, COM_STMT_PREPARE, ref query @ ..] => self.mysql_statements.prepare(query.into()),
            [_, _, _, 0, COM_STMT_EXECUTE, a, b, c, d, ..] => {
                self.executed = self.mysql_statements.execute(u32::from_le_bytes([a, b, c, d])).cloned();
            }
            _ => self.executed = None,
        }
        if let [b'P', 0, _, _, _, parse @ ..] = read {
            let (name, rest) = c_string(parse);
            if self.statements.len() < MAX_STATEMENTS || self.statements.contains_key(name) {
                self.statements.insert(name.into(), c_string(rest).0.into());
            }
        }
    }

    pub fn decode(&self) -> Option<String> {
        let bytes = match &self.bytes[..] {
            // TLS, and PostgreSQL's password.
            [0x14..=0x17, 3, ..] | [b'p', 0, ..] => return None,
            [b'Q', 0, _, _, _, query @ ..] => c_string(query).0.into(),
            [b'P', 0, _, _, _, parse @ ..] => c_string(c_string(parse).1).0.into(),
            [b'B', 0, _, _, _, bind @ ..] => self.bound_statement(bind)?,
            // MySQL 8 puts an empty list of attributes before the query.
            [_, _, _, 0, COM_QUERY | COM_STMT_PREPARE, query @ ..] => {
                query.strip_prefix(&[0, 1]).unwrap_or(query).into()
            }
            [_, _, _, 0, COM_STMT_EXECUTE, ..] => self.executed.as_deref()?.into(),
            // MySQL numbers the packets of a login from one.
            [_, _, 0, 1..=9, ..] => return None,
            [b'*', array @ ..] => without_password(redis_command(array)),
            other => without_password(first_line(other)),
        };
        let text = Vec::from_iter(String::from_utf8_lossy(&bytes).split_whitespace()).join(" ");
        (!text.is_empty()).then(|| text.chars().take(MAX_DECODED).collect())
    }

    /// The statement of a `Bind` message, and the parameters that it has as text.
    fn bound_statement(&self, bind: &[u8]) -> Option<Vec<u8>> {
        let (name, rest) = c_string(c_string(bind).1);
        let mut text = self.statements.get(name)?.to_vec();
        for (number, value) in (1..).zip(text_parameters(rest).unwrap_or_default()) {
            text.extend(
                [format!("{} ${number} = ", if number == 1 { " with" } else { "," }).as_bytes(), value].concat(),
            );
        }
        Some(text)
    }
}

/// The parameters in the rest of a `Bind` message, as far as they are whole. None if any is binary.
fn text_parameters(bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let (&formats, rest) = bytes.split_first_chunk()?;
    let (formats, rest) = rest.split_at_checked(2 * usize::from(u16::from_be_bytes(formats)))?;
    let (&count, mut rest) = rest.split_first_chunk().filter(|_| formats.iter().all(|&byte| byte == 0))?;
    let next = || {
        let (&length, after) = rest.split_first_chunk()?;
        let value;
        (value, rest) = match usize::try_from(i32::from_be_bytes(length)) {
            Ok(length) => after.split_at_checked(length)?,
            Err(_) => (&b"NULL"[..], after),
        };
        Some(value)
    };
    Some(std::iter::from_fn(next).take(u16::from_be_bytes(count).into()).collect())
}

/// The words of the first array, which follows its `*`.
fn redis_command(mut rest: &[u8]) -> Vec<u8> {
    let number = |rest: &mut &[u8]| {
        let (line, after) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')? + 1);
        *rest = after;
        str::from_utf8(line).ok()?.trim().trim_start_matches('$').parse::<usize>().ok()
    };
    let count = number(&mut rest).unwrap_or(0);
    let next = || {
        let length = number(&mut rest)?.min(rest.len());
        let word = &rest[..length];
        rest = rest.get(length + 2..).unwrap_or_default();
        Some(word)
    };
    Vec::from_iter(std::iter::from_fn(next).take(count)).join(&b' ')
}

/// The line of HTTP or memcached. The bytes of a binary protocol are escaped.
fn first_line(bytes: &[u8]) -> Vec<u8> {
    let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default().trim_ascii();
    if line.iter().any(u8::is_ascii_control) { bytes.escape_ascii().collect() } else { line.into() }
}

fn without_password(command: Vec<u8>) -> Vec<u8> {
    let verb = command.split(|&byte| byte == b' ').next().unwrap_or_default();
    let has_password = WITH_PASSWORD.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(verb));
    if has_password { verb.into() } else { command }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUESTS: [(&[u8], Option<&str>); 14] = [
        (b"GET /a?b=1 HTTP/1.1\r\nCookie: secret\r\n", Some("GET /a?b=1 HTTP/1.1")),
        (b"set key 0 0 5\r\nvalue\r\n", Some("set key 0 0 5")),
        (b"*2\r\n$3\r\nDEL\r\n$4\r\na\r\nb\r\n*1\r\n$4\r\nPING\r\n", Some("DEL a b")),
        (b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$9000\r\ncut sh", Some("SET k cut sh")),
        (b"*2\r\n$4\r\nauth\r\n$6\r\nsecret\r\n", Some("auth")),
        (b"Q\0\0\0\x20select\n   'caf\xc3\xa9'\0", Some("select 'café'")),
        (b"P\0\0\0\x20one\0UPDATE t SET a = $1, b = $2\0\0\0", Some("UPDATE t SET a = $1, b = $2")),
        (
            b"B\0\0\0\x20\0one\0\0\0\0\x02\0\0\0\x0242\xff\xff\xff\xff\0\0",
            Some("UPDATE t SET a = $1, b = $2 with $1 = 42, $2 = NULL"),
        ),
        (b"B\0\0\0\x20\0two\0\0\0\0\0", None),
        (b"p\0\0\0\x0bsecret\0", None),
        (b"\x0b\0\0\0\x03\0\x01select 1", Some("select 1")),
        (b"\x50\0\0\x01\x85\xa6secret", None),
        (b"\x17\x03\x03\0\x20", None),
        (b"\x80\x01\x1b[2J", Some(r"\x80\x01\x1b[2J")),
    ];

    #[test]
    fn each_protocol_is_decoded_without_its_credentials_however_the_reads_are_split() {
        let mut text = RequestText::new(true);
        for (request, expected) in REQUESTS {
            text.add(request, true);
            assert_eq!(text.decode().as_deref(), expected);
            text.add(&request[..4], true);
            text.add(&request[4..], false);
            assert_eq!(text.decode().as_deref(), expected);
        }
    }

    #[test]
    fn an_execute_of_mysql_has_the_text_of_its_statement() {
        let mut text = RequestText::new(true);
        for statement in [&b"\x16select ?"[..], b"\x16delete ?"] {
            text.add(b"\x09\0\0\0", true);
            text.add(statement, false);
        }
        let decoded = [2, 1, 2].map(|id| {
            text.add(&[10, 0, 0, 0, COM_STMT_EXECUTE, id, 0, 0, 0, 0, 1, 0, 0, 0], true);
            text.decode()
        });
        assert_eq!(decoded, [None, Some("select ?".into()), Some("delete ?".into())]);
    }

    #[test]
    fn damaged_requests_give_short_text_of_one_line() {
        let (mut text, mut random) = (RequestText::new(true), fastrand::Rng::with_seed(1));
        for _ in 0..20_000 {
            let mut bytes = random.choice(REQUESTS).unwrap().0.repeat(random.usize(1..12));
            let place = random.usize(..bytes.len().min(24));
            bytes[place] = random.u8(..);
            bytes.truncate(random.usize(..400));
            text.add(&bytes, random.bool());
            assert!(text.decode().is_none_or(|text| text.chars().count() <= MAX_DECODED && !text.contains('\n')));
        }
    }
}

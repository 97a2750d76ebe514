//! Shortens the names of functions, and the paths of calls, for a person to read.

/// A longer name loses its middle.
const MAX_NAME: usize = 60;

/// A Go name without the folders above its package, if those begin with a host: `go.etcd.io/bbolt.Open` is `bbolt.Open`.
pub(super) fn without_import_path(name: &str) -> &str {
    let path = &name
        [..name.find(|letter: char| !letter.is_alphanumeric() && !"./-_%~".contains(letter)).unwrap_or(name.len())];
    let is_hosted = path.split_once('/').is_some_and(|(host, _)| host.trim_matches('.').contains('.'));
    // A major version, as in `client/v3`, is not the package's name.
    let is_version = |part: &str| {
        part.strip_prefix('v')
            .and_then(|rest| rest.split('.').next())
            .is_some_and(|number| number.parse::<u8>().is_ok())
    };
    let package = path.rmatch_indices('/').map(|(at, _)| &name[at + 1..]).find(|rest| !is_version(rest));
    package.filter(|_| is_hosted).unwrap_or(name)
}

/// A function's name without its parameters, its template arguments and Go's import path.
pub fn short_name(name: &str) -> String {
    let name = without_import_path(name);
    let (mut short, mut depth) = (String::new(), 0usize);
    let is_demangled = name.contains("::") || name.ends_with(')');
    // Rust puts `::` before a function's type arguments, and before an `impl` that is a part of its path.
    let plain = String::from_iter(name.split("::<").enumerate().flat_map(|(index, part)| {
        let opening = if index == 0 {
            ""
        } else if part.starts_with("impl ") {
            "::<"
        } else {
            "<"
        };
        [opening, part]
    }));
    for letter in plain.strip_suffix(" const").unwrap_or(&plain).chars() {
        // Other brackets are a part of the name: `<T as Trait>::f`, `(anonymous namespace)::f` and `operator<<`.
        let follows_name = || {
            let is_operator = ["operator", "operator<"].iter().any(|end| short.ends_with(end));
            !is_operator && short.ends_with(|last: char| !" :<".contains(last))
        };
        match letter {
            '<' | '(' if depth > 0 || follows_name() || (letter == '(' && short.ends_with('<')) => depth += 1,
            '>' | ')' if depth > 0 => depth -= 1,
            _ if depth == 0 => short.push(letter),
            _ => {}
        }
    }
    let letters = Vec::from_iter(if is_demangled && depth == 0 { short.chars() } else { name.chars() });
    match letters.len() {
        ..=MAX_NAME => letters.into_iter().collect(),
        length => {
            [&letters[..MAX_NAME / 3], &['…'], &letters[length - MAX_NAME / 3 * 2 + 1..]].concat().into_iter().collect()
        }
    }
}

/// The short names on a path, with each recursion folded into the first call of its function.
pub fn folded_path<'a>(functions: impl Iterator<Item = &'a String>) -> Vec<String> {
    let mut path: Vec<(&String, bool)> = Vec::new();
    for function in functions {
        match path.iter().position(|&(known, _)| known == function) {
            Some(first) => {
                path.truncate(first + 1);
                path[first].1 = true;
            }
            None => path.push((function, false)),
        }
    }
    let named = path.into_iter().map(|(name, recurs)| short_name(name) + if recurs { " (recursive)" } else { "" });
    let mut names = Vec::from_iter(named);
    // Overloads and instances of a template often call one another.
    names.dedup();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_its_parameters_and_template_arguments() {
        for (name, short) in [
            ("std::vector<std::pair<int, long> >::at(unsigned long) const", "std::vector::at"),
            ("(anonymous namespace)::run(void (*)(int))", "(anonymous namespace)::run"),
            ("Less::operator()(int, int) const", "Less::operator()"),
            ("operator<<(std::ostream&, int)", "operator<<"),
            ("<shop::Cart<T> as core::ops::Drop>::drop", "<shop::Cart as core::ops::Drop>::drop"),
            ("raw::poll::<shop::serve::{closure#0}, Arc<Handle>>", "raw::poll"),
            ("time::<impl time::Handle>::process", "time::<impl time::Handle>::process"),
            ("main::{{closure}}", "main::{{closure}}"),
            ("google.golang.org/grpc/internal/transport.(*Stream).Read", "transport.(*Stream).Read"),
            ("go.etcd.io/etcd/client/v3.Get[a.io/b.Key]", "client/v3.Get[a.io/b.Key]"),
            ("net/http.(*conn).serve", "net/http.(*conn).serve"),
            ("odd::(name", "odd::(name"),
            ("odd<name>", "odd<name>"),
        ] {
            assert_eq!(short_name(name), short);
        }
        assert_eq!(short_name(&"é".repeat(500)).chars().count(), MAX_NAME);
    }

    #[test]
    fn recursion_is_folded() {
        let path = ["main", "walk", "visit", "walk", "visit", "walk", "leaf"].map(String::from);
        assert_eq!(folded_path(path.iter()), ["main", "walk (recursive)", "leaf"]);
    }
}

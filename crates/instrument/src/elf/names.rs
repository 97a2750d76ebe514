//! Demangles symbols, and interprets the suffixes that compilers append to them.

/// The suffixes of a compiler's specialised copy of a function, whose parameters and result may differ.
const CLONE_SUFFIXES: [&str; 7] = ["constprop", "isra", "part", "specialized", "clone", "argprom", "argelim"];
/// The suffixes of code that was split from a function, and that only jumps lead to.
const FRAGMENT_SUFFIXES: [&str; 4] = ["cold", "warm", "eh", "__part"];
/// The suffixes that only keep a name apart from others, as LTO must for static functions.
const UNIQUENESS_SUFFIXES: [&str; 5] = ["lto_priv", "llvm", "localalias", "__uniq", "cfi"];

/// Marks a symbol that is shown as it is.
const VERBATIM: char = '\u{1}';

/// A symbol for a name in which nothing is mangled or a suffix, as in Go's `bytes.clone` and `main.run.func1.2`.
pub fn verbatim(name: &str) -> Box<str> {
    format!("{VERBATIM}{name}").into()
}

/// The demangled name, without a Rust hash or a compiler's suffix.
pub fn demangle(symbol: &str) -> String {
    if let Some(name) = symbol.strip_prefix(VERBATIM) {
        return name.into();
    }
    let symbol = without_suffix(symbol);
    if is_rust(symbol)
        && let Ok(name) = rustc_demangle::try_demangle(symbol)
    {
        return format!("{name:#}");
    }
    let options = cpp_demangle::DemangleOptions::new().no_return_type();
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.and_then(|name| name.demangle_with_options(&options).ok()).unwrap_or_else(|| symbol.into())
}

fn has_suffix(symbol: &str, suffixes: &[&str]) -> bool {
    symbol.split('.').skip(1).any(|word| suffixes.contains(&word))
}

/// Whether the symbol names a part that a compiler or BOLT has split from a function, mostly because it seldom runs.
pub fn is_fragment(symbol: &str) -> bool {
    has_suffix(symbol, &FRAGMENT_SUFFIXES)
}

/// Whether the symbol names a compiler's specialised copy of a function.
pub fn is_clone(symbol: &str) -> bool {
    has_suffix(symbol, &CLONE_SUFFIXES)
}

fn is_rust(symbol: &str) -> bool {
    // The older Rust mangling is also valid C++, and differs by the hash that ends it.
    symbol.starts_with("_R")
        || (symbol.ends_with('E') && symbol.rsplit_once("17h").is_some_and(|(_, hash)| hash.len() == 17))
}

/// The symbol without the suffixes and numbers that compilers append, such as `.isra.0`.
pub fn without_suffix(symbol: &str) -> &str {
    let mut stem = symbol;
    while let Some((before, word)) = stem.rsplit_once('.') {
        let is_number = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
        let is_suffix = [&CLONE_SUFFIXES[..], &FRAGMENT_SUFFIXES, &UNIQUENESS_SUFFIXES]
            .iter()
            .any(|suffixes| suffixes.contains(&word));
        if before.is_empty() || !(is_number || is_suffix) {
            break;
        }
        stem = before;
    }
    stem
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_mangling_hashes_and_suffixes() {
        let cases = [
            ("main", "main"),
            ("f", "f"),
            ("dictRelease.constprop.0.isra.0", "dictRelease"),
            ("helper.1", "helper"),
            ("_ZN3FooixEi", "Foo::operator[](int)"),
            ("_Z3maxIiET_S0_S0_.part.0", "max<int>(int, int)"),
            ("_ZN4demo4main28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE", "demo::main::{{closure}}"),
            ("_ZN4demo3run17h0123456789abcdefE.llvm.1234567", "demo::run"),
            ("_RNvCs15kBYyAo9fc_4shop7example", "shop::example"),
            ("_Znonsense", "_Znonsense"),
            (&verbatim("bytes.clone.1"), "bytes.clone.1"),
        ];
        for (symbol, name) in cases {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn fragments_and_copies_are_told_by_their_suffix() {
        assert!(["parse.cold", "parse.isra.0.cold.3", "parse.__part.2"].into_iter().all(is_fragment));
        assert!(!is_fragment("cold") && !is_fragment("parse.part.0"));
        assert!(
            is_clone("parse.lto_priv.0.constprop.1") && !is_clone("parse.lto_priv.0") && !is_clone("parse.llvm.12")
        );
    }
}

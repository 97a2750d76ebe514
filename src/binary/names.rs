//! Turns symbols into the names that people know their functions by.

/// What compilers append to the name of a copy or a part of a function.
const SUFFIXES: [&str; 11] =
    ["constprop", "isra", "part", "cold", "lto_priv", "llvm", "localalias", "__uniq", "specialized", "clone", "cfi"];

/// The demangled name, without a Rust hash or a compiler's suffix.
pub fn readable(symbol: &str) -> String {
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

/// Whether the symbol names the rarely run part that a compiler split from a function.
pub fn is_cold_part(symbol: &str) -> bool {
    symbol.split('.').skip(1).any(|word| word == "cold")
}

fn is_rust(symbol: &str) -> bool {
    // The older Rust mangling is also valid C++, and differs by the hash that ends it.
    symbol.starts_with("_R")
        || (symbol.ends_with('E') && symbol.rsplit_once("17h").is_some_and(|(_, hash)| hash.len() == 17))
}

pub fn without_suffix(symbol: &str) -> &str {
    let mut stem = symbol;
    while let Some((before, word)) = stem.rsplit_once('.') {
        let is_number = !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit());
        if before.is_empty() || !(is_number || SUFFIXES.contains(&word)) {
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
        ];
        for (symbol, name) in cases {
            assert_eq!(readable(symbol), name);
        }
    }

    #[test]
    fn cold_parts_are_told_by_their_suffix() {
        assert!(is_cold_part("parse.cold") && is_cold_part("parse.isra.0.cold.3"));
        assert!(!is_cold_part("cold") && !is_cold_part("parse.part.0"));
    }
}

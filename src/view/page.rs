//! Puts the page together as one document, which loads nothing from anywhere.

use std::io;

/// The page's script is these modules joined, so each must come after the modules that it imports. An import must take
/// one line, and no two modules may define the same name.
const MODULES: [&str; 14] = [
    include_str!("page/base/text.js"),
    include_str!("page/base/dom.js"),
    include_str!("page/base/source.js"),
    include_str!("page/base/route.js"),
    include_str!("page/base/place.js"),
    include_str!("page/charts.js"),
    include_str!("page/paint.js"),
    include_str!("page/timeline.js"),
    include_str!("page/contrast.js"),
    include_str!("page/hops.js"),
    include_str!("page/stall.js"),
    include_str!("page/heat.js"),
    include_str!("page/functions.js"),
    include_str!("page/main.js"),
];

/// A random token, for the server's URL and for the script's nonce.
pub fn secret() -> io::Result<String> {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(hex::encode(bytes))
}

/// Escapes JSON so that it can't end the `<script>` element that it stands in.
pub fn escape_for_script(json: &str) -> String {
    json.replace('<', r"\u003c")
}

/// `index` and `answers` are JSON. Only the script that bears `nonce` may run.
pub fn assemble(index: &str, answers: &str, nonce: &str) -> String {
    let lines = MODULES.iter().flat_map(|module| module.lines()).filter(|line| !line.starts_with("import "));
    let script = Vec::from_iter(lines.map(|line| line.strip_prefix("export ").unwrap_or(line))).join("\n");
    let (style, index, answers) =
        (include_str!("page/style.css"), escape_for_script(index), escape_for_script(answers));
    format!(
        include_str!("page/index.html"),
        style = style,
        script = script,
        index = index,
        answers = answers,
        nonce = nonce
    )
}

/// Whether a file that begins with `head` is a page that slowcall has written.
pub fn is_page(head: &[u8]) -> bool {
    head.starts_with(b"<!doctype html>") && String::from_utf8_lossy(head).contains("<title>slowcall</title>")
}

//! Draws bars side by side, on logarithmic scales that begin at one.

use std::fmt::Write;

const ROW: usize = 26;
const LABELS: usize = 200;
const PANEL: usize = 230;
const LONGEST: f64 = 170.0;

/// A length and its label.
type Bar = (f64, String);

/// Each row has a name, and for each title a number with its text.
pub fn bars(titles: &[&str], rows: &[(&str, Vec<Option<Bar>>)]) -> String {
    let (width, height) = (LABELS + PANEL * titles.len(), ROW * (rows.len() + 2));
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    for (panel, title) in titles.iter().enumerate() {
        let left = LABELS + PANEL * panel;
        let most = rows.iter().filter_map(|(_, cells)| Some(cells[panel].as_ref()?.0)).fold(2.0, f64::max);
        writeln!(svg, "<text x='{left}' y='18' font-weight='bold'>{title}</text>").unwrap();
        for ((name, cells), top) in rows.iter().zip((ROW + 4..).step_by(ROW)) {
            let Some((number, text)) = &cells[panel] else { continue };
            let length = (LONGEST * number.ln() / most.ln()).max(1.0) as usize;
            let colour = if name.starts_with("slowcall") { "#1f6feb" } else { "#9aa4af" };
            writeln!(svg, "<rect x='{left}' y='{top}' width='{length}' height='18' fill='{colour}'/>").unwrap();
            writeln!(svg, "<text x='{}' y='{}'>{text}</text>", left + length + 4, top + 13).unwrap();
        }
    }
    for ((name, _), base) in rows.iter().zip((ROW + 17..).step_by(ROW)) {
        writeln!(svg, "<text x='{}' y='{base}' text-anchor='end'>{}</text>", LABELS - 8, name.replace('`', ""))
            .unwrap();
    }
    svg + &format!("<text x='{LABELS}' y='{}' fill='#666'>Logarithmic; shorter is better.</text>\n</svg>\n", height - 8)
}

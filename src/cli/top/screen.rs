//! Draws `top`. It uses no colour, so it reads on any terminal.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Wrap};
use slowcall_format::base::histogram::Histogram;
use slowcall_format::base::text::{Escaped, counted, grouped, percent, with_module};
use slowcall_recorder::sys::procfs;

use super::table::{LiveRow, LiveTable, SortColumn};

/// A histogram has a bar for each factor of four, from 64 ns to 1 s.
const BARS: usize = 13;
const FIRST_BUCKET: u16 = 24;
const BUCKETS_PER_BAR: u16 = 16;
const SCALE: &str = "  µs   ms   s";

pub enum InputMode {
    Browsing,
    Filtering,
    Explaining { lines: Vec<String>, top: usize },
}

pub struct Screen {
    title: String,
    pub table: LiveTable,
    pub mode: InputMode,
    /// How many rows fit on the screen.
    pub page: usize,
    /// The position of the top row on the screen, among the rows that are shown.
    first_row: usize,
}

/// Draws a histogram in one line. The heights are logarithmic, so that one slow call shows beside millions of others.
fn bars(histogram: &Histogram) -> String {
    let mut counts = [0u64; BARS];
    for &(bucket, count) in histogram.buckets() {
        let bar = &mut counts[usize::from(bucket.saturating_sub(FIRST_BUCKET) / BUCKETS_PER_BAR).min(BARS - 1)];
        *bar = bar.saturating_add(count);
    }
    let most = counts.into_iter().max().unwrap_or(0).max(2) as f64;
    let bar = |count: u64| ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][((count as f64).log(most) * 7.0).round() as usize];
    counts.into_iter().map(|count| if count == 0 { ' ' } else { bar(count) }).collect()
}

fn line(row: &LiveRow) -> String {
    let figure = &row.figure;
    let [p50, p99, max] = row
        .times
        .map_or(["-"; 3].map(Into::into), |times| [times.p50, times.p99, times.max].map(|time| time.to_string()));
    let rate = if figure.stats.retired { "retired".into() } else { grouped(row.rate) };
    let name = with_module(&figure.name, &figure.module);
    let marks = [(figure.stats.light.is_some(), " [light]"), (row.is_idle, " [idle]")];
    let mark = String::from_iter(marks.into_iter().filter_map(|(applies, mark)| applies.then_some(mark)));
    format!("{rate:>11} {p50:>9} {p99:>9} {max:>9}  {}  {name}{mark}", bars(&figure.stats.histogram))
}

impl Screen {
    pub fn new(pid: u32) -> Self {
        let title = format!("{} (process {pid})", Escaped(procfs::thread_name(pid, pid).unwrap_or_default()));
        Self { title, table: LiveTable::new(), mode: InputMode::Browsing, page: 1, first_row: 0 }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let heights = [Constraint::Length(2), Constraint::Fill(1), Constraint::Length(1)];
        let [head, body, foot] = Layout::vertical(heights).areas(frame.area());
        let table = &self.table;
        let overhead = table.overhead.map_or("-".into(), percent);
        let functions = counted(table.count() as u64, "function");
        let status = format!("   {functions}, {} retired   overhead now {overhead}", grouped(table.retired));
        frame.render_widget(Line::from_iter([self.title.as_str().bold(), status.into()]), head);

        let filter = Escaped(&table.filter);
        let keys = match self.mode {
            InputMode::Filtering => format!("filter: {filter}▏  Enter keeps it   Esc clears it"),
            InputMode::Explaining { .. } => "↑↓ scroll   Esc back   q quit".into(),
            InputMode::Browsing if table.filter.is_empty() => {
                "↑↓ choose   Enter explain its slowest call   ←→ sort   / filter   q quit".into()
            }
            InputMode::Browsing => format!("↑↓ choose   Enter explain   ←→ sort   Esc clears /{filter}   q quit"),
        };
        frame.render_widget(Line::from(keys).dim(), foot);
        self.page = usize::from(body.height).saturating_sub(1).max(1);
        match &self.mode {
            InputMode::Explaining { lines, top } => {
                frame.render_widget(Paragraph::new(lines[*top..].join("\n")).wrap(Wrap { trim: false }), body);
            }
            _ => self.draw_table(frame, body),
        }
    }

    fn draw_table(&mut self, frame: &mut Frame<'_>, area: Rect) {
        let (table, position) = (&self.table, self.table.position());
        self.first_row = self.first_row.clamp((position + 1).saturating_sub(self.page), position);
        let title = |column: SortColumn, name: &str| format!("{}{name}", if table.order == column { "▾" } else { "" });
        let heading = format!(
            "{:>11} {:>9} {:>9} {:>9}  {SCALE}  {}",
            title(SortColumn::Rate, "calls/s"),
            title(SortColumn::P50, "p50"),
            title(SortColumn::P99, "p99"),
            title(SortColumn::Max, "max"),
            title(SortColumn::Name, "function"),
        );
        let rows = table.shown.iter().enumerate().skip(self.first_row).take(self.page).map(|(place, &index)| {
            let text = Span::from(format!("{:width$}", line(table.row(index)), width = area.width.into()));
            Line::from(if place == position { text.reversed() } else { text })
        });
        frame.render_widget(
            Paragraph::new(Vec::from_iter(std::iter::once(Line::from(heading).bold()).chain(rows))),
            area,
        );
    }
}

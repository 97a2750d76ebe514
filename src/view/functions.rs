//! The answers about functions and requests: their histograms and heat maps.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::{Value, json};
use slowcall_analysis::explain::RequestIdentity;
use slowcall_analysis::explain::names::short_name;
use slowcall_analysis::index::functions::FunctionKey;
use slowcall_analysis::views::heatmap::{BUCKETS_PER_ROW, COLUMNS, CellPosition, Heatmap};
use slowcall_format::base::histogram::bounds;
use slowcall_format::base::units::Nanos;
use slowcall_format::{Call, CallStats, ExchangeStats, FunctionId};

use super::query::CallKey;
use super::{IndexedFile, plain};

/// How many of the functions that were skipped for one reason are named.
const SKIPPED_SHOWN: usize = 200;

/// The functions that have calls, the one with the most time first.
pub fn called(indexed: &IndexedFile<'_>) -> Vec<FunctionKey> {
    let functions = indexed.index.functions;
    let mut called =
        Vec::from_iter(functions.iter_with_keys().filter(|(_, info)| info.stats.calls() > 0).map(|(key, _)| key));
    called.sort_by_key(|&key| Reverse(functions[key].stats.total_ns));
    called
}

/// `row`, with the fields of a histogram.
fn with_latencies(mut row: Value, stats: &CallStats) -> Value {
    let buckets = stats.histogram.buckets().iter().map(|&(bucket, count)| (bounds(bucket).0, bounds(bucket).1, count));
    row["calls"] = json!(stats.calls());
    row["total"] = json!(stats.total_ns);
    for (name, quantile) in [("p50", 0.5), ("p99", 0.99), ("p999", 0.999)] {
        row[name] = json!(stats.quantile(quantile));
    }
    row["max"] = json!(stats.max());
    row["hasGaps"] = json!(stats.has_gaps);
    row["samples"] = json!(stats.light.map(|light| light.samples));
    row["buckets"] = json!(Vec::from_iter(buckets));
    row
}

/// The functions that could not be traced, by the reason, the commonest first.
pub fn skipped_json(indexed: &IndexedFile<'_>) -> Vec<Value> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for info in indexed.index.functions.iter().filter(|info| info.stats.calls() == 0) {
        info.skipped.iter().for_each(|reason| by_reason.entry(reason).or_default().push(&info.name));
    }
    let mut reasons = Vec::from_iter(by_reason);
    reasons.sort_by_key(|(_, names)| Reverse(names.len()));
    let row = |(reason, names): (&String, Vec<&String>)| {
        let shown = Vec::from_iter(names.iter().take(SKIPPED_SHOWN).map(|name| plain(&short_name(name))));
        json!({"reason": plain(reason), "count": names.len(), "names": shown})
    };
    reasons.into_iter().map(row).collect()
}

/// `open` is the time of its longest call that had not ended.
pub fn function_json(indexed: &IndexedFile<'_>, key: FunctionKey, open: Option<Nanos>) -> Value {
    let info = &indexed.index.functions[key];
    let until = info.stats.until_ns.filter(|_| info.stats.retired);
    let row = json!({
        "row": key.0,
        "name": plain(&info.name),
        "short": plain(&short_name(&info.name)),
        "open": open,
        "retiredAt": until.map(|until| indexed.relative(indexed.index.recording.start.time_ns + until)),
        "module": plain(&info.module),
        "source": info.file.as_ref().zip(info.line).map(|(file, line)| format!("{}:{line}", plain(file))),
        "isSpan": info.is_span,
        "isRetired": info.stats.retired,
    });
    with_latencies(row, &info.stats)
}

/// A row for each listener or peer and each label, the one with the most time first.
pub fn exchanges_json(exchanges: &[ExchangeStats]) -> Vec<Value> {
    let mut exchanges = Vec::from_iter(exchanges);
    exchanges.sort_by_key(|one| Reverse(one.stats.total_ns));
    let row = |ExchangeStats { server, label, stats }: &ExchangeStats| {
        with_latencies(json!({"address": plain(server), "label": label.as_deref().map(plain)}), stats)
    };
    exchanges.into_iter().map(row).collect()
}

pub fn heatmap_json(indexed: &IndexedFile<'_>, heatmap: &Heatmap) -> Value {
    let mut cells: Vec<_> = heatmap.cells.iter().collect();
    cells.sort_by_key(|&(position, _)| position);
    let cells = cells.into_iter().map(|(&CellPosition { column, row }, cell)| {
        let (low, high) = (bounds(row * BUCKETS_PER_ROW).0, bounds((row + 1) * BUCKETS_PER_ROW - 1).1);
        json!([column, low, high, cell.calls, cell.slowest.duration, CallKey::of(&cell.slowest).to_string()])
    });
    let slowest = heatmap.slowest.iter().map(|call| call_json(indexed, call));
    json!({"columns": COLUMNS, "cells": Vec::from_iter(cells), "slowest": Vec::from_iter(slowest)})
}

pub fn call_json(indexed: &IndexedFile<'_>, call: &Call) -> Value {
    let request = (call.function == FunctionId::REQUEST).then(|| indexed.index.request(call.thread, call.start));
    json!({
        "what": request.flatten().map(|request| plain(&RequestIdentity::of(&request.exchange).phrase())),
        "key": CallKey::of(call).to_string(),
        "thread": indexed.thread_json(call.thread),
        "start": indexed.relative(call.start),
        "duration": call.duration,
        "end": call.end,
    })
}

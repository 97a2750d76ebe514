// The shapes of the server's answers. Times are nanoseconds, and moments count from the start of a recording.

export interface Index {
  title: string;
  files: Listing[];
  /** The index of the file to open first: the one with the slowest outlier. */
  first: number;
  notes: string[];
  /** A clause on what a standalone file leaves out. */
  leftOut?: string;
}

export interface Listing {
  name: string;
  when: string | null;
  occasion: string;
  rule: string | null;
  function: string | null;
  duration: number | null;
}

export interface Summary {
  host: string;
  when: string | null;
  length: number;
  /** For a flight recorder's file: how long its run had lasted, all of which the histograms count. */
  run: number | null;
  hasOutlier: boolean;
  skipped: { reason: string; count: number; names: string[] }[];
  minDuration: number;
  /** A sentence on what tracing cost. */
  overhead: string;
  /** Why there may have been a stall, to show if none is listed. */
  doubt: string | null;
  hasCalls: boolean;
  warnings: string[];
  functions: Row[];
  requests: Exchanges[];
  dependencies: Exchanges[];
  stalls: Stall[];
  stallKinds: number;
}

export interface Latencies {
  calls: number;
  total: number;
  p50: number | null;
  p99: number | null;
  p999: number | null;
  max: number | null;
  hasGaps: boolean;
  /** How many samples the times are estimated from, if the function was light. */
  samples: number | null;
  buckets: [low: number, high: number, count: number][];
}

/** A function. `row` is its number in the recording. */
export interface Row extends Latencies {
  row: number;
  name: string;
  /** The name without its parameters and template arguments. */
  short: string;
  /** The time of its longest call that had not ended. */
  open: number | null;
  retiredAt: number | null;
  module: string;
  source: string | null;
  isSpan: boolean;
  isRetired: boolean;
}

/** The requests with one label, to one listener or peer. */
export interface Exchanges extends Latencies {
  address: string;
  label: string | null;
}

export interface Thread {
  pid: number;
  tid: number;
  name: string;
}

export type Path = [name: string, module: string, short: string][];

/** A time of one thread, and its causes. */
export interface Explained {
  service: string;
  thread: Thread;
  duration: number;
  /** The cause that has the most time. */
  cause: string;
  /** Lines with the captured values and the hits around it. */
  circumstances: string[];
  parts: Part[];
}

/** A request in another recording. Its times count from the start of the stall that leads to it. */
export interface Hop extends Explained {
  /** The position of the hop that made it. */
  parent: number | null;
  file: string;
  heading: string;
  sent: number;
  awaited: number;
  arrived: number;
}

export interface Stall extends Explained {
  headline: string;
  /** What the stall is of, in a word or two. */
  subject: string;
  function: string | null;
  key: string | null;
  involved: string[];
  when: string | null;
  start: number;
  count: number;
  share: number;
  callers: Path;
  hops: Hop[];
}

interface Activity {
  cause: string;
  label: string;
  resource: string | null;
  path: Path;
  place: string | null;
}

export interface Part extends Activity {
  detail: string | null;
  time: number;
  isInferred: boolean;
  kernel: string[];
  others: Other[];
}

export interface Other extends Activity {
  who: string;
  isTask: boolean;
  time: number;
  verb: string;
  thread: Thread;
}

export interface Call {
  /** For a request, who asked for what. */
  what: string | null;
  key: string;
  thread: Thread;
  start: number;
  duration: number;
  end: string;
}

export type Cell = [column: number, low: number, high: number, count: number, slowest: number, key: string];

export interface Heat {
  columns: number;
  cells: Cell[];
  slowest: Call[];
}

export interface Side {
  calls: number;
  total: number;
  own: number;
}

export interface Contrast {
  typical: Call | null;
  median: number | null;
  lines: { row: number; name: string; short: string; depth: number; slow: Side; typical: Side; isMarked: boolean }[];
  paused: number;
  leftOut: number;
}

export type Bar = [start: number, length: number, row: number, count: number, end: string, depth: number];
export type Sample = [time: number, kind: string, stack: string[]];

export interface State {
  start: number;
  end: number;
  kind: string;
  label: string;
  isRough?: boolean;
  /** Whether it stands for several short states, of which this one has the most time. */
  isMixed?: boolean;
  resource?: string;
  other?: Thread & { time: number };
}

export interface Track {
  thread: Thread;
  lanes: [depth: number, bars: Bar[]][];
  states: State[];
  /** The samples of the stack, and then the hits, whose kind is "hit". */
  samples: Sample[];
  /** The captured values. The key is their call's start, length and row, with spaces between. */
  values: Record<string, string>;
}

export interface Picture {
  from: number;
  to: number;
  /** Calls that are shorter than this may share a bar. */
  grain: number;
  /** The recorder's time at moment 0, which the keys of calls are made from. */
  origin: string;
  names: Record<number, string>;
  tracks: Track[];
  hiddenThreads: number;
  hasStates: boolean;
  hasDeeper: boolean;
}

// What the page's own modules share.

export interface Page {
  file: number;
  summary: Summary;
  route: URLSearchParams;
}

export interface Range {
  from: number;
  to: number;
}

/** Something that is drawn on the timeline. */
export interface Spot extends Range {
  track: Track;
  bar?: Bar;
  depth?: number;
  state?: State;
  sample?: Sample;
}

//! A client's JavaScript regular expression, run only where it cannot take long.
//!
//! regress backtracks, and cannot be interrupted. So the most steps that a search could take are worked
//! out first, from the expression's shape and the text's length.

use regress::{Flags, Regex};

use super::socket_path::Script;

const MAX_SOURCE: usize = 512;
/// For all of one page's scripts together.
const MAX_STEPS: f64 = 1e6;
/// The length of an everyday path.
const SHORT_PATH: usize = 40;

impl Script {
    /// `among` is the number of scripts that share the allowance.
    pub(super) fn applies_to(&self, target: &str, among: usize) -> bool {
        self.path_regex.as_deref().map(trimmed).is_none_or(|source| {
            is_affordable(source, target.len(), among)
                && compile(source).is_ok_and(|regex| regex.find(target).is_some())
        })
    }

    pub(super) fn is_too_costly(&self, among: usize) -> bool {
        self.path_regex
            .as_deref()
            .map(trimmed)
            .is_some_and(|source| !is_affordable(source, SHORT_PATH, among))
    }
}

pub fn compile(source: &str) -> Result<Regex, String> {
    if source.len() > MAX_SOURCE {
        return Err(format!("it can have {MAX_SOURCE} bytes"));
    }
    // The optimiser unrolls counted repeats, which is work of its own.
    Regex::with_flags(source, Flags { no_opt: true, ..Flags::default() }).map_err(|error| error.to_string())
}

/// `.*` is common at either end, where it only adds steps.
fn trimmed(source: &str) -> &str {
    let source = source.strip_prefix(".*").map_or(source, |rest| rest.strip_prefix('?').unwrap_or(rest));
    source.strip_suffix(".*").filter(|rest| !rest.ends_with('\\')).unwrap_or(source)
}

fn is_affordable(source: &str, length: usize, among: usize) -> bool {
    let mut reader = Reader { rest: source.as_bytes(), has_alternatives: false };
    let shape = reader.alternatives(0);
    let anchored = source.starts_with('^') && !reader.has_alternatives;
    // The loops share the text between them, and an unanchored search tries each start, like one more.
    let loops = shape.loops + u32::from(!anchored);
    let splits: f64 =
        (1..=loops).map(|index| (length as f64 + f64::from(index)) / f64::from(index)).product();
    let steps = shape.ways * splits * shape.length.max(1.0) + length as f64;
    steps * among as f64 <= MAX_STEPS
}

/// What a part of an expression can make a search do.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    /// Ways through its alternatives and optional parts.
    ways: f64,
    /// Repeats of open length, along any one way.
    loops: u32,
    /// Other steps along any one way.
    length: f64,
}

const ONE_STEP: Shape = Shape { ways: 1.0, loops: 0, length: 1.0 };

/// Reads an expression that is known to be valid. Where in doubt, it counts more.
struct Reader<'a> {
    rest: &'a [u8],
    /// At the top level.
    has_alternatives: bool,
}

impl Reader<'_> {
    /// Up to and including the end of the group.
    fn alternatives(&mut self, depth: usize) -> Shape {
        let (mut all, mut one) = (Shape { ways: 0.0, ..ONE_STEP }, ONE_STEP);
        loop {
            let atom = match self.next() {
                end @ (None | Some(b')' | b'|')) => {
                    let (loops, length) = (all.loops.max(one.loops), all.length.max(one.length));
                    (all, one) = (Shape { ways: all.ways + one.ways, loops, length }, ONE_STEP);
                    if end != Some(b'|') {
                        return all;
                    }
                    self.has_alternatives |= depth == 0;
                    continue;
                }
                Some(b'(') => {
                    self.skip(b'?');
                    self.alternatives(depth + 1)
                }
                Some(b'[') => {
                    while self
                        .next()
                        .is_some_and(|byte| byte != b']' && (byte != b'\\' || self.next().is_some()))
                    {
                    }
                    ONE_STEP
                }
                // Engines differ on where this escape ends.
                Some(b'\\') if self.rest.starts_with(b"u{") => Shape { ways: f64::INFINITY, ..ONE_STEP },
                // A back reference compares up to the whole text.
                Some(b'\\') => {
                    Shape { loops: matches!(self.next(), Some(b'1'..=b'9' | b'k')).into(), ..ONE_STEP }
                }
                Some(_) => ONE_STEP,
            };
            let part = self.repeated(atom);
            one = Shape {
                ways: one.ways * part.ways,
                loops: one.loops + part.loops,
                length: one.length + part.length,
            };
        }
    }

    fn repeated(&mut self, atom: Shape) -> Shape {
        let (least, is_exact) = if self.skip(b'?') {
            self.skip(b'?');
            return Shape { ways: atom.ways + 1.0, ..atom };
        } else if self.skip(b'*') || self.skip(b'+') {
            (1.0, false)
        } else if let Some(count) = self.count() {
            count
        } else {
            return atom;
        };
        self.skip(b'?');
        // A choice inside a repeat is made anew in each round, which is what takes exponential time.
        let ways = if atom.ways > 1.0 || atom.loops > 0 { f64::INFINITY } else { 1.0 };
        Shape { ways, loops: (!is_exact).into(), length: atom.length * least.max(1.0) }
    }

    /// `{N}`, `{N,}` or `{N,M}`. Any other brace is a plain character.
    fn count(&mut self) -> Option<(f64, bool)> {
        let inside = self.rest.strip_prefix(b"{")?;
        let end = inside.iter().position(|byte| !matches!(byte, b'0'..=b'9' | b','))?;
        let text = str::from_utf8(&inside[..end]).ok().filter(|text| text.matches(',').count() < 2)?;
        let least = text.split(',').next()?.parse().ok()?;
        self.rest = inside[end..].strip_prefix(b"}")?;
        Some((least, !text.contains(',')))
    }

    fn next(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn skip(&mut self, byte: u8) -> bool {
        self.rest.first() == Some(&byte) && self.next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applies(source: &str, target: &str) -> bool {
        let script = Script { src: "a".into(), r#async: None, defer: None, path_regex: Some(source.into()) };
        script.applies_to(target, 1)
    }

    #[test]
    fn everyday_expressions_match_as_in_javascript_even_with_a_long_query() {
        let query = format!("?state={}", "x".repeat(600));
        for (source, yes, no) in [
            (r"^\/admin", "/admin/users", "/x/admin"),
            (r"^(?!/api/).*", "/apis", "/api/v1"),
            (r"^/(en|de)/docs/\d{4}/[^/]+/?", "/de/docs/2026/a", "/fr/docs/2026/a"),
            (r".*\.html.*", "/a.html", "/a.htm"),
            (r".*?\.html", "/a.html", "/a.htm"),
            (r"^/[(*]{1,}[^]x{", "/(*-x{", "/-x{"),
        ] {
            assert!(applies(source, &format!("{yes}{query}")) && !applies(source, no), "{source}");
        }
    }

    #[test]
    fn an_expression_that_could_take_long_is_not_run() {
        let (options, alternatives) = ("a?".repeat(30), "(a|a)".repeat(30));
        for source in
            ["(a+)+", "(a|a)*", "((a?){9}){9}", "a*a*a*a*a*a*a*a*", "(){999999999}", &options, &alternatives]
        {
            let target = "a".repeat(SHORT_PATH);
            assert!(compile(source).is_ok() && !applies(source, &target), "{source}");
        }
        assert!(applies("a*a*b?", &"a".repeat(60)) && !applies("a*a*b?", &"a".repeat(10_000)));
    }
}

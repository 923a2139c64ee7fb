//! Markdown tables, and the figures in them.

pub const MIB: f64 = (1 << 20) as f64;

pub fn table(head: &[impl AsRef<str>], rows: &[Vec<String>]) {
    let head: Vec<_> = head.iter().map(AsRef::as_ref).collect();
    println!("| {} |\n|---|{}", head.join(" | "), "--:|".repeat(head.len() - 1));
    rows.iter().for_each(|row| println!("| {} |", row.join(" | ")));
    println!();
}

/// Labelled figures, in the order that they were taken.
#[derive(Default)]
pub struct Column(Vec<(&'static str, String)>);

impl Column {
    pub fn add(&mut self, label: &'static str, value: f64, unit: &str) {
        self.note(label, format!("{} {unit}", figure(value)));
    }

    pub fn note(&mut self, label: &'static str, text: String) {
        eprintln!("  {label}: {text}");
        self.0.push((label, text));
    }
}

/// Prints columns that have the same labels.
pub fn side_by_side(columns: &[(String, Column)]) {
    let Some((_, Column(first))) = columns.first() else { return };
    let head: Vec<_> = [""].into_iter().chain(columns.iter().map(|(name, _)| name.as_str())).collect();
    let row = |(at, (label, _)): (usize, &(&str, _))| {
        [label.to_string()]
            .into_iter()
            .chain(columns.iter().map(|(_, column)| column.0[at].1.clone()))
            .collect()
    };
    table(&head, &first.iter().enumerate().map(row).collect::<Vec<_>>());
}

/// About three significant digits.
pub fn figure(value: f64) -> String {
    match value.abs() {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..10_000.0 => whole(value.round() as usize),
        _ => whole((value / 100.0).round() as usize * 100),
    }
}

pub fn whole(value: usize) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", whole(value / 1000), value % 1000) }
}

/// By nearest rank.
pub fn percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 50)
}

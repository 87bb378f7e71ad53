//! Regular expressions for the values of `format` that are enforced.

use std::fmt;

/// A kind of string that JSON Schema defines, and that a regular expression can describe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Format {
    DateTime,
    Date,
    Time,
    Duration,
    Email,
    Hostname,
    Ipv4,
    Ipv6,
    Uuid,
    Uri,
}

const NAMES: [(&str, Format); 10] = [
    ("date-time", Format::DateTime),
    ("date", Format::Date),
    ("time", Format::Time),
    ("duration", Format::Duration),
    ("email", Format::Email),
    ("hostname", Format::Hostname),
    ("ipv4", Format::Ipv4),
    ("ipv6", Format::Ipv6),
    ("uuid", Format::Uuid),
    ("uri", Format::Uri),
];

const HEX: &str = "[0-9a-fA-F]";
const CLOCK: &str = r"([01]\d|2[0-3]):[0-5]\d";
const OCTET: &str = r"([1-9]?\d|1\d\d|2[0-4]\d|25[0-5])";

impl Format {
    pub(super) fn named(name: &str) -> Option<Self> {
        NAMES.iter().find(|&&(known, _)| known == name).map(|&(_, format)| format)
    }

    pub(super) fn names() -> impl fmt::Display {
        NAMES.map(|(name, _)| name).join(", ")
    }

    /// The patterns that a string of this format must all match.
    ///
    /// Many validators also hold an email address to SMTP's limits on the lengths of its parts. Those limits are
    /// enforced unless the schema `has_pattern` of its own, since the two together would be too costly.
    pub(super) fn patterns(self, has_pattern: bool) -> Vec<String> {
        let whole = match self {
            Self::DateTime => format!("{}[Tt]{}", date(), time()),
            Self::Date => date(),
            Self::Time => time(),
            Self::Duration => duration(),
            Self::Email => {
                let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
                let label = "[0-9a-zA-Z]([0-9a-zA-Z-]*[0-9a-zA-Z])?";
                let domain = if has_pattern { format!(r"{label}(\.{label})*") } else { hostname() };
                format!(r"{atom}(\.{atom})*@({domain}|\[{}\])", ipv4())
            }
            Self::Hostname => hostname(),
            Self::Ipv4 => ipv4(),
            Self::Ipv6 => ipv6(),
            Self::Uuid => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
            Self::Uri => uri(),
        };
        let lengths = match self {
            Self::Email if !has_pattern => Some("^[^@]{1,64}@[^@]{1,253}$"),
            Self::Hostname => Some("^[^]{1,253}$"),
            _ => None,
        };
        [format!("^({whole})$")].into_iter().chain(lengths.map(str::to_owned)).collect()
    }
}

/// RFC 3339's `full-date`, on days that exist.
fn date() -> String {
    let every_year = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let multiple_of_4 = "(0[48]|[2468][048]|[13579][26])";
    format!(r"(\d{{4}}-({every_year})|(\d\d{multiple_of_4}|{multiple_of_4}00)-02-29)")
}

/// RFC 3339's `full-time`, without leap seconds, which few minutes have.
fn time() -> String {
    format!(r"{CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{CLOCK})")
}

/// From appendix A of RFC 3339: no unit is skipped between two that are given.
fn duration() -> String {
    let units = |[a, b, c]: [char; 3]| format!(r"\d+({a}(\d+{b}(\d+{c})?)?|{b}(\d+{c})?|{c})");
    let (days, hours) = (units(['Y', 'M', 'D']), units(['H', 'M', 'S']));
    format!(r"P({days}(T{hours})?|T{hours}|\d+W)")
}

/// A host name as in RFC 1123. Hyphens in both the third and fourth places of a label are ruled out, since they mark
/// Punycode, which a regular expression cannot check.
fn hostname() -> String {
    let (end, any) = ("[0-9a-zA-Z]", "[0-9a-zA-Z-]");
    let label = format!("{end}({any}{{0,2}}{end}|{any}({end}{any}|-{end}){any}{{0,58}}{end})?");
    format!(r"{label}(\.{label})*")
}

fn ipv4() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

/// An IPv6 address has eight groups. `::` stands for one or more of them, and an IPv4 address may replace the last two.
fn ipv6() -> String {
    let (group, ipv4) = (format!("{HEX}{{1,4}}"), ipv4());
    let mut options = vec![format!("({group}:){{6}}({group}:{group}|{ipv4})")];
    for before in 0..=7usize {
        let mut tails = vec![String::new()];
        tails.extend(6usize.checked_sub(before).map(|more| format!("({group}:){{0,{more}}}{group}")));
        tails.extend(5usize.checked_sub(before).map(|more| format!("({group}:){{0,{more}}}{ipv4}")));
        let head = if before == 0 { ":".to_owned() } else { format!("({group}:){{{before}}}") };
        options.push(format!("{head}:({})", tails.join("|")));
    }
    format!("({})", options.join("|"))
}

/// RFC 3986's `URI`.
fn uri() -> String {
    let plain = r"\w.~!$&'()*+,;=\-";
    let of = |more: &str| format!("([{plain}{more}]|%{HEX}{{2}})");
    let host = format!(r"(\[({}|v{HEX}+\.[{plain}:]+)\]|{}*)", ipv6(), of(""));
    let (path, tail) = (of(":@/"), of(":@/?"));
    let with_host = format!(r"//({}*@)?{host}(:\d*)?(/{path}*)?", of(":"));
    format!(r"[a-zA-Z][0-9a-zA-Z+.-]*:({with_host}|/?({}{path}*)?)(\?{tail}*)?(#{tail}*)?", of(":@"))
}

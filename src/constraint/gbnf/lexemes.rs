//! Chooses the parts of a grammar that llguidance's lexer may match as a whole.
//!
//! The lexer runs all expected lexemes at once, and goes on while any of them can take the next
//! byte. So it loses a parse when one lexeme is complete, the next byte may follow that lexeme, and
//! some lexeme swallows the byte: `[a-z]+ "s"` as two lexemes never ends. Single characters swallow
//! nothing and are always right, but cost an Earley step each. This module starts from the largest
//! regular parts, and splits those that could swallow a byte until none can.
//!
//! Every approximation here errs towards splitting, which costs time and never changes the language.

use std::collections::HashSet;
use std::ops::{BitOrAssign, RangeInclusive};

use super::{Id, Node, Tree, repeats};

/// The most nodes, and the longest path, in one lexeme with its rules written out.
const MAX_SIZE: usize = 100_000;
const MAX_HEIGHT: usize = 200;
/// Rounds of splitting, and automaton states visited in one, before settling for single characters.
const MAX_ROUNDS: usize = 32;
const MAX_WORK: usize = 300_000;

/// Which nodes are lexemes, wherever a rule uses them.
pub(super) struct Plan(Vec<bool>);

impl Plan {
    pub(super) fn new(tree: &mut Tree) -> Self {
        repeats::replace_recursion(tree);
        repeats::disambiguate(tree, &regular(tree));
        group_regular_runs(tree);
        let mut plan = Self(regular(tree));
        let follow = follow(tree);
        for _ in 0..MAX_ROUNDS {
            match greedy_lexemes(tree, &plan.lexemes(tree), &follow) {
                Some(greedy) if greedy.is_empty() => return plan,
                Some(greedy) => greedy.into_iter().for_each(|id| plan.0[id] = false),
                None => break,
            }
        }
        Self::characters(tree)
    }

    pub(super) fn characters(tree: &Tree) -> Self {
        Self(tree.nodes.iter().map(|node| matches!(node, Node::Class(_))).collect())
    }

    pub(super) fn is_lexeme(&self, id: Id) -> bool {
        self.0[id]
    }

    fn lexemes(&self, tree: &Tree) -> Vec<Id> {
        let (mut lexemes, mut seen, mut todo) = (Vec::new(), vec![false; tree.nodes.len()], vec![tree.root]);
        while let Some(id) = todo.pop() {
            match (std::mem::replace(&mut seen[id], true), self.is_lexeme(id)) {
                (true, _) => {}
                (false, true) => lexemes.push(id),
                (false, false) => todo.extend(tree.nodes[id].children()),
            }
        }
        lexemes
    }
}

/// Visits each node once `needed(node)` of its children have been accepted, and returns those accepted.
fn bottom_up(tree: &Tree, needed: impl Fn(&Node) -> usize, mut accept: impl FnMut(Id) -> bool) -> Vec<bool> {
    let mut parents = vec![Vec::new(); tree.nodes.len()];
    for (id, node) in tree.nodes.iter().enumerate() {
        node.children().iter().for_each(|&child| parents[child].push(id));
    }
    let mut missing: Vec<_> = tree.nodes.iter().map(needed).collect();
    let mut ready: Vec<_> = (0..missing.len()).filter(|&id| missing[id] == 0).collect();
    let mut accepted = vec![false; missing.len()];
    while let Some(id) = ready.pop() {
        accepted[id] = accept(id);
        for &parent in parents[id].iter().filter(|_| accepted[id]) {
            if missing[parent] == 1 {
                ready.push(parent);
            }
            missing[parent] = missing[parent].saturating_sub(1);
        }
    }
    accepted
}

/// The nodes without recursion or tokens, that are small enough to be one regular expression.
fn regular(tree: &Tree) -> Vec<bool> {
    let mut measures = vec![(0usize, 0usize); tree.nodes.len()];
    let fits = |id: Id| {
        let children = tree.nodes[id].children().iter().map(|&child| measures[child]);
        let (size, height) =
            children.fold((1, 1), |(size, height), (s, h)| (s.saturating_add(size), height.max(h + 1)));
        measures[id] = (size, height);
        size <= MAX_SIZE && height <= MAX_HEIGHT && !matches!(tree.nodes[id], Node::Token { .. })
    };
    bottom_up(tree, |node| node.children().len(), fits)
}

fn nullable(tree: &Tree) -> Vec<bool> {
    let needed = |node: &Node| match node {
        Node::Sequence(items) => items.len(),
        Node::Repeat { min: 0, .. } => 0,
        _ => 1,
    };
    bottom_up(tree, needed, |_| true)
}

/// Makes one node of regular neighbours in a sequence that is not regular, so they can be one lexeme.
fn group_regular_runs(tree: &mut Tree) {
    let regular = regular(tree);
    for id in (0..regular.len()).filter(|&id| !regular[id]) {
        let Node::Sequence(items) = &tree.nodes[id] else { continue };
        let items = items.clone();
        let runs = items.chunk_by(|&a, &b| regular[a] && regular[b]).map(|run| match run {
            [only] => *only,
            _ => {
                tree.nodes.push(Node::Sequence(run.to_vec()));
                tree.nodes.len() - 1
            }
        });
        let grouped = Node::Sequence(runs.collect());
        tree.nodes[id] = grouped;
    }
}

/// A set of first bytes of characters. The lexer decides on that byte, so it stands for the character.
#[derive(Clone, Copy, Default, PartialEq)]
struct Bytes([u128; 2]);

impl Bytes {
    fn of(class: &[RangeInclusive<char>]) -> Self {
        let first_byte = |c: &char| c.encode_utf8(&mut [0; 4]).as_bytes()[0];
        let mut bytes = Self::default();
        for byte in class.iter().flat_map(|range| first_byte(range.start())..=first_byte(range.end())) {
            bytes.0[usize::from(byte / 128)] |= 1 << (byte % 128);
        }
        bytes
    }

    fn contains(self, byte: u8) -> bool {
        self.0[usize::from(byte / 128)] >> (byte % 128) & 1 == 1
    }

    fn meets(self, other: Self) -> bool {
        (self.0[0] & other.0[0]) | (self.0[1] & other.0[1]) != 0
    }
}

impl BitOrAssign for Bytes {
    fn bitor_assign(&mut self, other: Self) {
        self.0 = [self.0[0] | other.0[0], self.0[1] | other.0[1]];
    }
}

/// Adds each set to those that `flows` lists for it, until nothing changes.
fn spread(mut sets: Vec<Bytes>, flows: &[Vec<Id>]) -> Vec<Bytes> {
    let mut todo: Vec<_> = (0..sets.len()).collect();
    while let Some(from) = todo.pop() {
        for &to in &flows[from] {
            let (before, added) = (sets[to], sets[from]);
            sets[to] |= added;
            if sets[to] != before {
                todo.push(to);
            }
        }
    }
    sets
}

/// The bytes that each node can start with.
fn first(tree: &Tree, nullable: &[bool]) -> Vec<Bytes> {
    let mut sets = vec![Bytes::default(); tree.nodes.len()];
    let mut flows = vec![Vec::new(); tree.nodes.len()];
    for (id, node) in tree.nodes.iter().enumerate() {
        if let Node::Class(class) = node {
            sets[id] = Bytes::of(class);
        }
        for &child in node.children() {
            flows[child].push(id);
            if matches!(node, Node::Sequence(_)) && !nullable[child] {
                break;
            }
        }
    }
    spread(sets, &flows)
}

/// The bytes that can come right after each node.
fn follow(tree: &Tree) -> Vec<Bytes> {
    let nullable = nullable(tree);
    let first = first(tree, &nullable);
    let mut sets = vec![Bytes::default(); tree.nodes.len()];
    let mut flows = vec![Vec::new(); tree.nodes.len()];
    for (id, node) in tree.nodes.iter().enumerate() {
        let (mut after, mut is_last) = (Bytes::default(), true);
        if let Node::Repeat { item, max: None | Some(2..), .. } = node {
            after = first[*item];
        }
        for &child in node.children().iter().rev() {
            sets[child] |= after;
            if is_last {
                flows[id].push(child);
            }
            if matches!(node, Node::Sequence(_)) {
                if !nullable[child] {
                    (after, is_last) = (Bytes::default(), false);
                }
                after |= first[child];
            }
        }
    }
    spread(sets, &flows)
}

/// A state of the nondeterministic automaton of all lexemes.
enum State {
    Take { bytes: Bytes, next: usize, lexeme: Id },
    Fork(Vec<usize>),
    Complete(Id),
}

/// Adds states that match node `id` and go on to `next`. A counted repetition becomes an endless one.
fn add_states(states: &mut Vec<State>, tree: &Tree, id: Id, next: usize, lexeme: Id) -> usize {
    let mut add = |id, next| add_states(states, tree, id, next, lexeme);
    let state = match &tree.nodes[id] {
        Node::Class(class) => State::Take { bytes: Bytes::of(class), next, lexeme },
        Node::Token { .. } => unreachable!("a token is never part of a lexeme"),
        Node::Rule(body) => return add(*body, next),
        Node::Sequence(items) => State::Fork(vec![items.iter().rev().fold(next, |next, &id| add(id, next))]),
        Node::Choice(options) => State::Fork(options.iter().map(|&id| add(id, next)).collect()),
        Node::Repeat { item, min, max } => {
            let after_item = states.len();
            states.push(State::Fork(vec![next]));
            let start = add_states(states, tree, *item, after_item, lexeme);
            if max.is_none_or(|max| max > 1) {
                states[after_item] = State::Fork(vec![start, next]);
            }
            State::Fork(if *min == 0 { vec![start, next] } else { vec![start] })
        }
    };
    states.push(state);
    states.len() - 1
}

/// The lexemes that could swallow a byte that follows a complete lexeme, or `None` if finding out
/// takes too long. This runs all lexemes at once, as if all were always expected.
fn greedy_lexemes(tree: &Tree, lexemes: &[Id], follow: &[Bytes]) -> Option<HashSet<Id>> {
    let mut greedy = HashSet::new();
    if lexemes.iter().all(|&id| follow[id] == Bytes::default()) {
        return Some(greedy);
    }
    let (mut states, mut starts) = (Vec::new(), Vec::new());
    for &id in lexemes {
        states.push(State::Complete(id));
        let complete = states.len() - 1;
        starts.push(add_states(&mut states, tree, id, complete, id));
        if states.len() > MAX_WORK {
            return None;
        }
    }

    let (mut seen, mut todo, mut work) = (HashSet::new(), vec![(starts, true)], 0);
    while let Some((mut live, at_start)) = todo.pop() {
        let (mut visited, mut takes, mut may_follow) = (HashSet::new(), Vec::new(), Bytes::default());
        while let Some(state) = live.pop() {
            match &states[state] {
                _ if !visited.insert(state) => {}
                State::Take { bytes, next, lexeme } => takes.push((*next, *bytes, *lexeme)),
                State::Fork(targets) => live.extend(targets),
                // The parser skips an empty lexeme without asking the lexer.
                State::Complete(_) if at_start => {}
                State::Complete(lexeme) => may_follow |= follow[*lexeme],
            }
        }
        work += visited.len();
        if work > MAX_WORK {
            return None;
        }
        greedy.extend(takes.iter().filter(|take| take.1.meets(may_follow)).map(|take| take.2));
        takes.sort_unstable_by_key(|take| take.0);
        for byte in 0..=u8::MAX {
            let mut next: Vec<_> =
                takes.iter().filter(|take| take.1.contains(byte)).map(|take| take.0).collect();
            next.dedup();
            if !next.is_empty() && !seen.contains(&next) {
                seen.insert(next.clone());
                todo.push((next, false));
            }
        }
    }
    Some(greedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether some class of several characters is a lexeme of its own, and so costs a step per character.
    fn goes_by_characters(source: &str) -> bool {
        let mut tree = super::super::parse(source).unwrap();
        let lexemes = Plan::new(&mut tree).lexemes(&tree);
        lexemes
            .into_iter()
            .map(|id| &tree.nodes[id])
            .any(|node| matches!(node, Node::Class(_)) && node.as_char().is_none())
    }

    #[test]
    fn only_what_could_swallow_a_byte_is_split() {
        let json = r#"
            root   ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
            value  ::= root | "[" ws (value ("," ws value)*)? "]" ws | string | "-"? [0-9]+ ("." [0-9]+)? ws
            string ::= "\"" ([^"\\] | "\\" .)* "\"" ws
            ws     ::= [ \n]{0,20}"#;
        assert!(!goes_by_characters(json));
        assert!(!goes_by_characters(r#"root ::= [a-z]+ "s""#));
        for root in ["item+", "item root | item", "root item | \"\"", "item root?", "([^()]+ group?)+"] {
            let rules = "item ::= [^()]+ | group\ngroup ::= \"(\" root \")\"";
            assert!(!goes_by_characters(&format!("root ::= {root}\n{rules}")), "{root}");
        }
        assert!(goes_by_characters(r#"root ::= [a-z]+ ("s" | "(" root ")")"#));
    }
}

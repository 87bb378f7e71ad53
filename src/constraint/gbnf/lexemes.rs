//! Chooses the parts of a grammar that llguidance's lexer may match as a whole.
//!
//! The lexer runs all expected lexemes at once, and goes on while any of them can take the next byte. So it loses a
//! parse when one lexeme is complete, the next byte may follow that lexeme, and some lexeme *swallows* the byte
//! instead. For example, if `[a-z]+ "s"` is two lexemes, the first takes every `s` and the text never ends.
//!
//! Lexemes of one character swallow nothing and are always correct, but cost an Earley step each. This module starts
//! from the largest regular parts, and splits those that could swallow a byte until none can. Every approximation here
//! errs towards splitting, which costs time and never changes the language.

use std::collections::HashSet;
use std::ops::{BitOrAssign, RangeInclusive};

use super::{Node, NodeId, Tree, repeats};

/// The most nodes in one lexeme, once the rules that it refers to are written out.
const MAX_SIZE: usize = 100_000;
/// The deepest nesting of those nodes.
const MAX_HEIGHT: usize = 200;
/// The most rounds of splitting. After that, the plan falls back to single characters.
const MAX_ROUNDS: usize = 32;
/// The most automaton states that one round may build or visit, with the same fallback.
const MAX_WORK: usize = 300_000;

/// For each node, whether it is matched as one lexeme where a rule uses it.
pub(super) struct LexemePlan(Vec<bool>);

impl LexemePlan {
    /// Finds the largest lexemes that are safe. This first rewrites `tree` into an equivalent that has larger ones.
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

    /// The plan in which each character is a lexeme.
    pub(super) fn characters(tree: &Tree) -> Self {
        Self(tree.nodes.iter().map(|node| matches!(node, Node::Class(_))).collect())
    }

    pub(super) fn is_lexeme(&self, id: NodeId) -> bool {
        self.0[id]
    }

    /// The lexemes that can be reached from the root without passing through another lexeme.
    fn lexemes(&self, tree: &Tree) -> Vec<NodeId> {
        let (mut lexemes, mut seen, mut todo) = (Vec::new(), vec![false; tree.nodes.len()], vec![tree.root]);
        while let Some(id) = todo.pop() {
            if std::mem::replace(&mut seen[id], true) {
                continue;
            }
            if self.is_lexeme(id) {
                lexemes.push(id);
            } else {
                todo.extend(tree.nodes[id].children());
            }
        }
        lexemes
    }
}

/// Computes a property that spreads from children to parents. A node is offered to `accept` once `needed(node)` of its
/// children have been accepted. Returns, for each node, whether it was accepted.
fn bottom_up(
    tree: &Tree,
    needed: impl Fn(&Node) -> usize,
    mut accept: impl FnMut(NodeId) -> bool,
) -> Vec<bool> {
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

/// For each node, whether it can be one regular expression: it has no recursion and no tokens, and is small enough.
fn regular(tree: &Tree) -> Vec<bool> {
    let mut measures = vec![(0usize, 0usize); tree.nodes.len()];
    let fits = |id: NodeId| {
        let children = tree.nodes[id].children().iter().map(|&child| measures[child]);
        let (size, height) =
            children.fold((1, 1), |(size, height), (s, h)| (s.saturating_add(size), height.max(h + 1)));
        measures[id] = (size, height);
        size <= MAX_SIZE && height <= MAX_HEIGHT && !matches!(tree.nodes[id], Node::Token { .. })
    };
    bottom_up(tree, |node| node.children().len(), fits)
}

/// For each node, whether it matches the empty text.
fn nullable(tree: &Tree) -> Vec<bool> {
    let needed = |node: &Node| match node {
        Node::Sequence(items) => items.len(),
        Node::Repeat { min: 0, .. } => 0,
        _ => 1,
    };
    bottom_up(tree, needed, |_| true)
}

/// In each sequence that is not regular, groups adjacent regular items under one node, so they can be one lexeme.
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

/// A set of bytes. A character is represented by its first byte in UTF-8, since the lexer decides on that byte.
#[derive(Clone, Copy, Default, PartialEq)]
struct ByteSet([u128; 2]);

impl ByteSet {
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

    fn intersects(self, other: Self) -> bool {
        (self.0[0] & other.0[0]) | (self.0[1] & other.0[1]) != 0
    }
}

impl BitOrAssign for ByteSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 = [self.0[0] | other.0[0], self.0[1] | other.0[1]];
    }
}

/// Adds each node's set to the sets of the nodes that `flows` lists for it, until nothing changes.
fn spread(mut sets: Vec<ByteSet>, flows: &[Vec<NodeId>]) -> Vec<ByteSet> {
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
fn first(tree: &Tree, nullable: &[bool]) -> Vec<ByteSet> {
    let mut sets = vec![ByteSet::default(); tree.nodes.len()];
    let mut flows = vec![Vec::new(); tree.nodes.len()];
    for (id, node) in tree.nodes.iter().enumerate() {
        if let Node::Class(class) = node {
            sets[id] = ByteSet::of(class);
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
fn follow(tree: &Tree) -> Vec<ByteSet> {
    let nullable = nullable(tree);
    let first = first(tree, &nullable);
    let mut sets = vec![ByteSet::default(); tree.nodes.len()];
    let mut flows = vec![Vec::new(); tree.nodes.len()];
    for (id, node) in tree.nodes.iter().enumerate() {
        let (mut after, mut is_last) = (ByteSet::default(), true);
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
                    (after, is_last) = (ByteSet::default(), false);
                }
                after |= first[child];
            }
        }
    }
    spread(sets, &flows)
}

/// A state of the nondeterministic automaton of all lexemes.
enum NfaState {
    Take(Transition),
    /// Goes on to any of these states without taking a character.
    Fork(Vec<usize>),
    /// This lexeme has matched.
    Complete(NodeId),
}

/// Takes a character of `lexeme` that starts with one of `bytes`, and goes on to the state `next`.
#[derive(Clone, Copy)]
struct Transition {
    bytes: ByteSet,
    next: usize,
    lexeme: NodeId,
}

/// Adds states that match the node `id` and then go on to `next`, and returns the first. A counted repetition is
/// treated as endless, which can only find more lexemes to split.
fn add_states(states: &mut Vec<NfaState>, tree: &Tree, id: NodeId, next: usize, lexeme: NodeId) -> usize {
    let mut add = |id, next| add_states(states, tree, id, next, lexeme);
    let state = match &tree.nodes[id] {
        Node::Class(class) => NfaState::Take(Transition { bytes: ByteSet::of(class), next, lexeme }),
        Node::Token { .. } => unreachable!("a token is never part of a lexeme"),
        Node::Rule(body) => return add(*body, next),
        Node::Sequence(items) => {
            NfaState::Fork(vec![items.iter().rev().fold(next, |next, &id| add(id, next))])
        }
        Node::Choice(options) => NfaState::Fork(options.iter().map(|&id| add(id, next)).collect()),
        Node::Repeat { item, min, max } => {
            let after_item = states.len();
            states.push(NfaState::Fork(vec![next]));
            let start = add_states(states, tree, *item, after_item, lexeme);
            if max.is_none_or(|max| max > 1) {
                states[after_item] = NfaState::Fork(vec![start, next]);
            }
            NfaState::Fork(if *min == 0 { vec![start, next] } else { vec![start] })
        }
    };
    states.push(state);
    states.len() - 1
}

/// The lexemes that could swallow a byte that follows a complete lexeme, or `None` if finding out
/// takes too long. This runs all lexemes at once, as if all were always expected.
fn greedy_lexemes(tree: &Tree, lexemes: &[NodeId], follow: &[ByteSet]) -> Option<HashSet<NodeId>> {
    let mut greedy = HashSet::new();
    if lexemes.iter().all(|&id| follow[id] == ByteSet::default()) {
        return Some(greedy);
    }
    let (mut states, mut starts) = (Vec::new(), Vec::new());
    for &id in lexemes {
        states.push(NfaState::Complete(id));
        let complete = states.len() - 1;
        starts.push(add_states(&mut states, tree, id, complete, id));
        if states.len() > MAX_WORK {
            return None;
        }
    }

    // Explore every set of states that can be live together, as in the subset construction. Each entry of `todo` is
    // such a set, and whether no character has been read yet.
    let (mut seen, mut todo, mut work) = (HashSet::new(), vec![(starts, true)], 0);
    while let Some((mut live, at_start)) = todo.pop() {
        let (mut visited, mut takes, mut may_follow) = (HashSet::new(), Vec::new(), ByteSet::default());
        while let Some(state) = live.pop() {
            match &states[state] {
                _ if !visited.insert(state) => {}
                NfaState::Take(transition) => takes.push(*transition),
                NfaState::Fork(targets) => live.extend(targets),
                // The parser skips an empty lexeme without asking the lexer.
                NfaState::Complete(_) if at_start => {}
                NfaState::Complete(lexeme) => may_follow |= follow[*lexeme],
            }
        }
        work += visited.len();
        if work > MAX_WORK {
            return None;
        }
        greedy.extend(takes.iter().filter(|take| take.bytes.intersects(may_follow)).map(|take| take.lexeme));
        takes.sort_unstable_by_key(|take| take.next);
        for byte in 0..=u8::MAX {
            let mut next: Vec<_> =
                takes.iter().filter(|take| take.bytes.contains(byte)).map(|take| take.next).collect();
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
        let lexemes = LexemePlan::new(&mut tree).lexemes(&tree);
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

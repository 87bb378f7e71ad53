//! Rewrites repetitions that can split one text in many ways, since the parser would follow every split at once.

use super::{Node, NodeId, Tree};

/// How many references to rules are followed in a row. There must be a limit, since they may form a cycle.
const MAX_REFERENCES: usize = 8;

/// Replaces each rule that is a recursive list, such as `list ::= item list | item`, with a repetition.
pub(super) fn replace_recursion(tree: &mut Tree) {
    for id in 0..tree.nodes.len() {
        if let Some((item, min)) = recursive_list(tree, id) {
            tree.nodes[id] = Node::Repeat { item, min, max: None };
        }
    }
}

/// If the node `id` is a list that is written by recursion, returns its item and the least number of items.
fn recursive_list(tree: &Tree, id: NodeId) -> Option<(NodeId, u32)> {
    let is_itself = |other| tree.resolve(other) == id;
    let is_optional = |other: NodeId| match tree.nodes[other] {
        Node::Repeat { item, min: 0, max: Some(1) } => is_itself(item),
        _ => false,
    };
    // In a sequence of two, this finds the item beside the recursive part.
    let beside = |pair: NodeId, is_rest: &dyn Fn(NodeId) -> bool| match &tree.nodes[pair] {
        Node::Sequence(parts) => match parts[..] {
            [item, rest] | [rest, item] if is_rest(rest) => Some(item),
            _ => None,
        },
        _ => None,
    };
    let with_base = |step, base: NodeId| match (beside(step, &is_itself)?, &tree.nodes[base]) {
        (item, Node::Sequence(parts)) if parts.is_empty() => Some((item, 0)),
        (item, _) => (tree.resolve(item) == tree.resolve(base)).then_some((item, 1)),
    };
    match &tree.nodes[id] {
        // `list ::= item list | item`, or `list ::= item list | ""`.
        Node::Choice(options) => match options[..] {
            [a, b] => with_base(a, b).or_else(|| with_base(b, a)),
            _ => None,
        },
        // `list ::= (item list)?`
        Node::Repeat { item, min: 0, max: Some(1) } => Some((beside(*item, &is_itself)?, 0)),
        // `list ::= item list?`
        _ => Some((beside(id, &is_optional)?, 1)),
    }
}

/// Rewrites ambiguous repetitions without changing the language. `regular` says which nodes can be lexemes.
pub(super) fn disambiguate(tree: &mut Tree, regular: &[bool]) {
    for id in 0..regular.len() {
        let Node::Repeat { item, min, max } = tree.nodes[id] else { continue };
        let rewritten = match max {
            None if min <= 1 && !regular[id] => {
                rewrite_runs(tree, regular, item, min).or_else(|| rewrite_words(tree, item, min, max))
            }
            Some(2..) => rewrite_words(tree, item, min, max),
            _ => None,
        };
        if let Some(node) = rewritten {
            tree.nodes[id] = node;
        }
    }
}

/// Rewrites `(text | group)*`, where only `text` is regular, as `text* (group text*)*`. Each run of text is then
/// matched whole, and can be one lexeme.
fn rewrite_runs(tree: &mut Tree, regular: &[bool], item: NodeId, min: u32) -> Option<Node> {
    let Node::Choice(options) = &tree.nodes[tree.resolve(item)] else { return None };
    let (texts, groups): (Vec<_>, Vec<_>) = options.iter().partition(|&&id| regular.get(id) == Some(&true));
    if texts.is_empty() || groups.is_empty() {
        return None;
    }
    let once = |id| match tree.nodes[tree.resolve(id)] {
        Node::Repeat { item, min: 1, max: None } => item,
        _ => id,
    };
    let texts = Node::Choice(texts.into_iter().map(once).collect());
    let (text, group) = (tree.add(texts), tree.add(Node::Choice(groups)));
    let run = tree.repeat(text, 1, None);
    let any_run = tree.repeat(run, 0, Some(1));
    let group_and_run = tree.add(Node::Sequence(vec![group, any_run]));
    let rest = tree.repeat(group_and_run, 0, None);
    let start = if min == 0 { any_run } else { tree.add(Node::Choice(vec![run, group_and_run])) };
    Some(Node::Sequence(vec![start, rest]))
}

/// Rewrites `(word+ gap?){1,n}` as `word+ (gap word+){0,n-1} gap?`, in which only a gap starts a new repetition. The
/// gap may also come first. `constraint::repeats` does the same for regular expressions.
fn rewrite_words(tree: &mut Tree, item: NodeId, min: u32, max: Option<u32>) -> Option<Node> {
    let Node::Sequence(parts) = &tree.nodes[tree.resolve(item)] else { return None };
    let &[first, second] = &parts[..] else { return None };
    let is_word = |id| matches!(tree.nodes[tree.resolve(id)], Node::Repeat { min: 0 | 1, max: None, .. });
    let gap = |id| match tree.nodes[tree.resolve(id)] {
        Node::Repeat { item, min: 0, max: max @ (None | Some(1..)) } => {
            Some(Node::Repeat { item, min: 1, max })
        }
        _ => None,
    };
    let (word, gap, insert_at) = match (gap(first), gap(second)) {
        (_, Some(gap)) if is_word(first) => (first, gap, 1),
        (Some(gap), _) if is_word(second) => (second, gap, 2),
        _ => return None,
    };
    let n_fixed = min.saturating_sub(1);
    let gap = tree.add(gap);
    let next = tree.add(Node::Sequence(vec![gap, word]));
    let mut parts = vec![first, second];
    parts.insert(insert_at, tree.repeat(next, 0, max.map(|max| max - n_fixed - 1)));
    if n_fixed > 0 {
        parts.insert(0, tree.repeat(item, n_fixed, Some(n_fixed)));
    }
    let all = tree.add(Node::Sequence(parts));
    Some(Node::Repeat { item: all, min: min.min(1), max: Some(1) })
}

impl Tree {
    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn repeat(&mut self, item: NodeId, min: u32, max: Option<u32>) -> NodeId {
        self.add(Node::Repeat { item, min, max })
    }

    /// Follows references to rules from the node `id`, and returns the node that they lead to.
    fn resolve(&self, id: NodeId) -> NodeId {
        (0..MAX_REFERENCES).fold(id, |id, _| if let Node::Rule(body) = self.nodes[id] { body } else { id })
    }
}

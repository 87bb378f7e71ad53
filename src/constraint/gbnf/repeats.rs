//! Rewrites repetitions that can split one text in many ways, since a parser follows them all.

use super::{Id, Node, Tree};

/// Makes a repetition of a rule such as `list ::= item list | item`.
pub(super) fn replace_recursion(tree: &mut Tree) {
    for id in 0..tree.nodes.len() {
        if let Some((item, min)) = listed(tree, id) {
            tree.nodes[id] = Node::Repeat { item, min, max: None };
        }
    }
}

/// What the node `id` repeats by using itself, and at least how often.
fn listed(tree: &Tree, id: Id) -> Option<(Id, u32)> {
    let is_itself = |other| tree.resolve(other) == id;
    let is_optional = |other: Id| matches!(tree.nodes[other], Node::Repeat { item, min: 0, max: Some(1) } if is_itself(item));
    let beside = |pair: Id, is_rest: &dyn Fn(Id) -> bool| match &tree.nodes[pair] {
        Node::Sequence(parts) => match parts[..] {
            [item, rest] | [rest, item] if is_rest(rest) => Some(item),
            _ => None,
        },
        _ => None,
    };
    let with_base = |step, base: Id| match (beside(step, &is_itself)?, &tree.nodes[base]) {
        (item, Node::Sequence(parts)) if parts.is_empty() => Some((item, 0)),
        (item, _) => (tree.resolve(item) == tree.resolve(base)).then_some((item, 1)),
    };
    match &tree.nodes[id] {
        Node::Choice(options) => match options[..] {
            [a, b] => with_base(a, b).or_else(|| with_base(b, a)),
            _ => None,
        },
        Node::Repeat { item, min: 0, max: Some(1) } => Some((beside(*item, &is_itself)?, 0)),
        _ => Some((beside(id, &is_optional)?, 1)),
    }
}

/// Changes no language. `regular` tells which nodes have no recursion and no tokens.
pub(super) fn disambiguate(tree: &mut Tree, regular: &[bool]) {
    for id in 0..regular.len() {
        let Node::Repeat { item, min, max } = tree.nodes[id] else { continue };
        let rewritten = match max {
            None if min <= 1 && !regular[id] => {
                runs(tree, regular, item, min).or_else(|| words(tree, item, min, max))
            }
            Some(2..) => words(tree, item, min, max),
            _ => None,
        };
        if let Some(node) = rewritten {
            tree.nodes[id] = node;
        }
    }
}

/// `(text | group)*` as `text* (group text*)*`, where each run of text is whole and can be one lexeme.
fn runs(tree: &mut Tree, regular: &[bool], item: Id, min: u32) -> Option<Node> {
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

/// `(word+ gap?){1,n}` as `word+ (gap word+){0,n-1} gap?`, which has only one count.
fn words(tree: &mut Tree, item: Id, min: u32, max: Option<u32>) -> Option<Node> {
    let Node::Sequence(parts) = &tree.nodes[tree.resolve(item)] else { return None };
    let &[first, second] = &parts[..] else { return None };
    let is_word = |id| matches!(tree.nodes[tree.resolve(id)], Node::Repeat { min: 0 | 1, max: None, .. });
    let gap = |id| match tree.nodes[tree.resolve(id)] {
        Node::Repeat { item, min: 0, max: max @ (None | Some(1..)) } => {
            Some(Node::Repeat { item, min: 1, max })
        }
        _ => None,
    };
    let (word, gap, place) = match (gap(first), gap(second)) {
        (_, Some(gap)) if is_word(first) => (first, gap, 1),
        (Some(gap), _) if is_word(second) => (second, gap, 2),
        _ => return None,
    };
    let n_fixed = min.saturating_sub(1);
    let gap = tree.add(gap);
    let next = tree.add(Node::Sequence(vec![gap, word]));
    let mut parts = vec![first, second];
    parts.insert(place, tree.repeat(next, 0, max.map(|max| max - n_fixed - 1)));
    if n_fixed > 0 {
        parts.insert(0, tree.repeat(item, n_fixed, Some(n_fixed)));
    }
    let all = tree.add(Node::Sequence(parts));
    Some(Node::Repeat { item: all, min: min.min(1), max: Some(1) })
}

impl Tree {
    fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn repeat(&mut self, item: Id, min: u32, max: Option<u32>) -> Id {
        self.add(Node::Repeat { item, min, max })
    }

    /// The node behind a few uses of rules. They may go in a circle.
    fn resolve(&self, id: Id) -> Id {
        (0..8).fold(id, |id, _| if let Node::Rule(body) = self.nodes[id] { body } else { id })
    }
}

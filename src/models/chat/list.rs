//! Lists that a template can modify. `transformers` forbids that, but llama.cpp allows it, so some templates in GGUF
//! files rely on it.

use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Serde, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};
use parking_lot::Mutex;

use super::python::invalid;

/// Jinja's `namespace` function, extended so that a list given as a keyword argument has `append` and `pop`.
pub(super) fn namespace(
    state: &mut State<'_, '_>,
    initial: Option<Value>,
    named: Kwargs,
) -> Result<Value, Error> {
    let mut arguments = Vec::from_iter(initial);
    let named = named.args().map(|name| {
        let value: Value = named.get(name)?;
        let is_list = value.kind() == ValueKind::Seq;
        let value =
            if is_list { Value::from_object(List(Mutex::new(value.try_iter()?.collect()))) } else { value };
        Ok((name, value))
    });
    let named = named.collect::<Result<Vec<_>, Error>>()?;
    arguments.extend((!named.is_empty()).then(|| Kwargs::from_iter(named).into()));
    Value::from_function(minijinja::functions::namespace).call(state, &arguments)
}

#[derive(Debug)]
struct List(Mutex<Vec<Value>>);

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.0.lock().get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.lock().len())
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        match method {
            "append" => {
                // The item is copied deeply, so that a list can never contain itself.
                let (item,): (&Value,) = from_args(args)?;
                let copy = serde_json::to_value(item).map_err(invalid)?;
                self.0.lock().push(Value::from(Serde(copy)));
                Ok(Value::from(()))
            }
            "pop" => {
                let (index,): (Option<usize>,) = from_args(args)?;
                let mut items = self.0.lock();
                let index = index.or(items.len().checked_sub(1)).filter(|&index| index < items.len());
                Ok(items.remove(index.ok_or_else(|| invalid("pop index out of range"))?))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}

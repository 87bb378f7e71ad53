//! The tools that a model may call.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::params::Fields;

/// A function that the model may call. Nothing in it becomes a control token.
///
/// In JSON, OpenAI's `{"type": "function", "function": {"name": …, "description": …, "parameters": …}}`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tool {
    /// The definition exactly as it was given, since templates print all of it.
    function: Map<String, Value>,
}

impl Tool {
    /// A tool whose arguments are an object that is valid under the JSON Schema `parameters`.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        let fields = [
            ("name", name.into().into()),
            ("description", description.into().into()),
            ("parameters", parameters),
        ];
        Self { function: fields.into_iter().map(|(field, value)| (field.to_owned(), value)).collect() }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.function["name"].as_str().unwrap_or_default()
    }

    /// Its description, if it has one.
    pub fn description(&self) -> Option<&str> {
        self.function.get("description")?.as_str()
    }

    /// The schema of its arguments. `None` if the schema is missing or empty, and the tool then takes no arguments.
    pub fn parameters(&self) -> Option<&Value> {
        self.function.get("parameters").filter(|schema| !schema.is_null() && **schema != json!({}))
    }

    /// A copy with an empty description and an empty schema in place of missing ones.
    pub(super) fn completed(&self) -> Self {
        let parameters = self.parameters().cloned().unwrap_or(json!({"type": "object", "properties": {}}));
        let mut function = self.function.clone();
        function.extend(Self::new(self.name(), self.description().unwrap_or_default(), parameters).function);
        Self { function }
    }

    /// Gives an empty description to each parameter that has none.
    pub(super) fn with_described_parameters(mut self) -> Self {
        let properties = self
            .function
            .get_mut("parameters")
            .and_then(|schema| schema.get_mut("properties")?.as_object_mut());
        for property in properties.into_iter().flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
            property.entry("description").or_insert("".into());
        }
        self
    }

    pub(super) fn read(mut tool: Fields, unused: &mut Map<String, Value>) -> Result<Self> {
        let function = tool.function()?;
        // The fields are checked on copies, since reading a field removes it and the definition must stay whole.
        function.clone().require::<String>("name")?;
        function.clone().take::<String>("description")?;
        if let Some(other) =
            ["input_schema", "inputSchema"].into_iter().find(|name| function.peek(name).is_some())
        {
            return Err(function.error(other, "the schema of the arguments must be called `parameters`"));
        }
        tool.leave_unless_empty(unused);
        Ok(Self { function: function.into_map() })
    }
}

impl Serialize for Tool {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({"type": "function", "function": self.function}).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tool {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::read_whole(deserializer, Self::read)
    }
}

/// Whether the model must call a tool, and which.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model may answer, call tools, or answer and then call tools.
    #[default]
    Auto,
    /// The model calls at least one tool, and writes no answer.
    Required,
    /// The model sees the tools, but cannot call one.
    None,
    /// The model calls this tool once, and writes no answer.
    Named(String),
}

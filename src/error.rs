//! The crate's one error type.

use std::fmt::Display;
use std::path::PathBuf;

use crate::constraint::ConstraintError;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless a variant says otherwise, the call changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A parameter or an argument breaks a rule.
    #[error("invalid {name} ({value}): {rule}")]
    Invalid {
        /// The parameter or argument.
        name: String,
        /// Its value.
        value: String,
        /// The rule that it breaks.
        rule: String,
    },

    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        source: std::io::Error,
    },

    /// ggml, llama.cpp or a device failed, for example by running out of memory.
    #[error("{0}")]
    Backend(String),

    /// An RPC server could not be reached or started.
    #[error("RPC server {endpoint}: {reason}")]
    Rpc {
        /// The server's `host:port`.
        endpoint: String,
        /// What went wrong.
        reason: String,
    },

    /// A model file could not be loaded, or holds a kind of model that generates no tokens.
    #[error("{}: {reason}", path.display())]
    Model {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// A model has no chat template, or its template failed or refused a conversation.
    #[cfg(feature = "chat")]
    #[error("chat template: {reason}")]
    ChatTemplate {
        /// What went wrong, and where in the template.
        reason: String,
    },

    /// Safetensors could not be converted to GGUF.
    #[cfg(feature = "convert")]
    #[error(transparent)]
    Convert(#[from] crate::convert::ConvertError),

    /// A model could not be fetched by name.
    #[cfg(feature = "hub")]
    #[error(transparent)]
    Hub(#[from] crate::hub::HubError),

    /// A constraint refused a token or could not go on.
    #[error(transparent)]
    Constraint(#[from] ConstraintError),

    /// A grammar is malformed, too large, or asks for something that cannot be enforced.
    #[cfg(feature = "grammar")]
    #[error(transparent)]
    Grammar(#[from] crate::constraint::GrammarError),
}

impl Error {
    /// An [`Error::Invalid`], for samplers and engines of other crates too.
    pub fn invalid(name: impl Display, value: impl Display, rule: impl Display) -> Self {
        Self::Invalid { name: name.to_string(), value: value.to_string(), rule: rule.to_string() }
    }
}

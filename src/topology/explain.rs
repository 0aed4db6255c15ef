//! Turns the broker's refusals into errors that say what to change.

use super::{Destination, Topology};
use crate::Error;
use crate::broker::{ACCESS_REFUSED, NOT_FOUND, Object, PRECONDITION_FAILED, RESOURCE_LOCKED, reply_code};

impl Topology {
    /// For a refusal to declare, find or consume `object`.
    pub fn explain(&self, object: &Object, source: lapin::Error) -> Error {
        let says = |words| source.to_string().contains(words);
        let users_dlx = matches!(object, Object::Exchange { name, .. } if self.users_dlx() == Some(name));
        let advice = match reply_code(&source) {
            Some(PRECONDITION_FAILED) if says("- cannot declare queue") => {
                "the vhost or the cluster is at its queue limit; raise `max-queues`, or set fewer delays, as each \
                 takes a queue"
                    .into()
            }
            Some(PRECONDITION_FAILED) if says("- invalid arg 'x-priority'") => {
                "it is a stream, where each retry would be appended for all its readers; use a quorum or a classic \
                 queue"
                    .into()
            }
            Some(PRECONDITION_FAILED) if !says("- inequivalent arg") => "the broker refused an argument".into(),
            Some(PRECONDITION_FAILED) if self.objects_for(Destination::DeadLetters).contains(object) => {
                "it exists with other settings; to use the DLX that you have, set `Quarantine::exchange`, or pick \
                 other names with `name_prefix`"
                    .into()
            }
            Some(PRECONDITION_FAILED) => "it exists with other settings; if it is meant for the guard, set \
                                          `declare(false)`, or else pick other names with `name_prefix`"
                .into(),
            Some(RESOURCE_LOCKED) => "it is exclusive to another connection; use `wrap` on that one".into(),
            Some(ACCESS_REFUSED) if users_dlx => return self.explain_publish(object, source),
            Some(ACCESS_REFUSED) if self.provisioned => {
                format!("the user lacks a permission; `poison-guard topology {}` prints those it needs", self.queue)
            }
            Some(ACCESS_REFUSED) => format!(
                "give the user configure, write and read permission on {:?} and the names that start with \"{}.\", \
                 or have them provisioned and set `declare(false)`",
                self.queue, self.prefix
            ),
            _ if is_absent(&source) && users_dlx => {
                "it does not exist; declare it, or correct the name given to `Quarantine::exchange`".into()
            }
            _ if is_absent(&source) => {
                format!("it does not exist; `poison-guard topology {}` prints what the guard needs", self.queue)
            }
            _ => return Error::Disconnected(source),
        };
        Error::Topology { object: object.to_string(), advice, source: source.into() }
    }

    /// For a refusal to publish to `exchange`.
    pub(super) fn explain_publish(&self, exchange: &Object, source: lapin::Error) -> Error {
        let advice = match reply_code(&source) {
            Some(ACCESS_REFUSED) if source.to_string().contains("- cannot publish to internal exchange") => {
                "it is internal, so no client can publish to it; use an exchange that is not, and bind this one to it"
            }
            Some(ACCESS_REFUSED) => "give the user write permission on it",
            _ => return self.explain(exchange, source),
        };
        Error::Topology { object: exchange.to_string(), advice: advice.into(), source: source.into() }
    }
}

/// A classic queue whose node is down is also a 404, but will be back.
pub(crate) fn is_absent(error: &lapin::Error) -> bool {
    reply_code(error) == Some(NOT_FOUND) && error.to_string().contains("NOT_FOUND - no ")
}

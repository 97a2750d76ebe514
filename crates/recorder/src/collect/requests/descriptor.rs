//! What is known of one of a process's descriptors.

use std::sync::Arc;

use slowcall_format::base::units::Nanos;

use super::exchanges::{Connection, DetailedTransfer, ExchangeOutput, SLOW_EXCHANGE};
use super::pairing::Side;
use super::socket_call::DescriptorKey;
use super::totals::UNKNOWN;
use crate::image::Image;

pub enum DescriptorState {
    /// `side` is known if the `connect` was seen.
    Unresolved {
        side: Option<Side>,
        transfers: Vec<DetailedTransfer>,
    },
    Connection(Box<Connection>),
    Listener(Arc<str>),
    /// `transfers` are those since it was last made quiet.
    Ignored {
        transfers: u32,
    },
}

pub struct Descriptor {
    pub first_seen: Nanos,
    /// The socket's inode, once its link has been read.
    pub inode: Option<u64>,
    pub state: DescriptorState,
}

/// The image of a descriptor, while its process is traced. The ids come from shared memory, so no other process may be
/// looked up.
pub fn live_image(images: &[Image], key: DescriptorKey) -> Option<&Image> {
    images.iter().find(|image| image.id == key.image).filter(|image| image.fork_group.is_member(key.pid))
}

impl Descriptor {
    /// Whether a descriptor that is to be looked up has a slow exchange, whose explanation will need the address.
    pub fn is_urgent(&self, now: Nanos) -> bool {
        match &self.state {
            DescriptorState::Connection(_) => true,
            DescriptorState::Unresolved { side: Some(Side::Client), transfers } => transfers
                .last()
                .is_some_and(|last| last.transfer.read.is_none() && now - last.transfer.moment() >= SLOW_EXCHANGE),
            _ => false,
        }
    }

    /// The connection, if the descriptor is one. If that was never looked up, its peer stays unknown.
    pub fn into_connection(self, output: &mut ExchangeOutput) -> Option<Box<Connection>> {
        match self.state {
            DescriptorState::Connection(connection) => Some(connection),
            DescriptorState::Unresolved { side, transfers } => {
                let mut connection = output.connection(side?, UNKNOWN, Some(self.first_seen));
                transfers.into_iter().for_each(|transfer| output.transfer(&mut connection, transfer));
                Some(connection)
            }
            _ => None,
        }
    }

    /// The descriptor is gone, and no `close` was seen.
    pub fn forget(self, output: &mut ExchangeOutput) {
        if let Some(mut connection) = self.into_connection(output) {
            output.finish(&mut connection);
        }
    }
}

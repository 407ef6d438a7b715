//! Redis Cluster routing: which node has a key's hash slot, and following `MOVED` and `ASK` redirects.
//!
//! The slot map is learned from redirects alone, so a standalone server is simply a node that never redirects.
//!
//! `redis` supplies the slot function and parses the redirects, but its cluster client is not used. That client resends
//! a command whose connection dropped, which would charge a budget twice. It also needs `CLUSTER SLOTS`, and its
//! `Connect` trait is static, so it cannot be given a [`Network`] or TLS settings.

use std::{collections::HashMap, sync::Arc};

use redis::{Cmd, FromRedisValue, RedisResult, cluster_routing::Slot};
use tokio::runtime::Handle;

use super::node::StoreNode;
use crate::{policy, upstream::net::Network};

/// The most times that one command is resent, after a redirect or `NOSCRIPT`.
const MAX_RESENDS: usize = 3;
const MAX_PEERS: usize = 256;

/// The store's known nodes, and the slots that each is known to have.
pub struct Topology {
    /// The node at `store.url`, which is asked for every slot whose owner is unknown.
    seed: StoreNode,
    /// The nodes that redirects have named, by address.
    peers: HashMap<String, StoreNode>,
    slots: HashMap<Slot, StoreNode>,
    /// Where the seed's connection runs. The peers' run there too, and not on the worker that was redirected.
    runtime: Handle,
}

impl Topology {
    pub fn new(seed: StoreNode) -> Self {
        Self { seed, peers: HashMap::new(), slots: HashMap::new(), runtime: Handle::current() }
    }

    /// The node to ask first for `key`.
    pub fn node_for(&self, key: &str) -> StoreNode {
        self.slots.get(&Slot::for_key(key)).filter(|node| !node.is_due_for_reconnect()).unwrap_or(&self.seed).clone()
    }

    /// The node at `address`, which is opened if need be, and recorded as the owner of `slot`.
    pub fn peer(
        &mut self,
        network: &Arc<dyn Network>,
        policy: &policy::StoreConfig,
        address: &str,
        slot: Option<Slot>,
    ) -> Result<StoreNode, String> {
        self.peers.retain(|_, node| !node.is_due_for_reconnect());
        if !self.peers.contains_key(address) && self.peers.len() == MAX_PEERS {
            return Err(format!("the limit of {MAX_PEERS} nodes is reached"));
        }
        let server = format!("{}://{address}", if policy.url.server.is_tls() { "https" } else { "http" }).parse()?;
        let _within = self.runtime.enter();
        let open = || StoreNode::open(network.clone(), server, policy.clone());
        let node = self.peers.entry(address.to_owned()).or_insert_with(open);
        self.slots.extend(slot.map(|slot| (slot, node.clone())));
        Ok(node.clone())
    }
}

/// Sends `command` to `node`, and follows redirects to the nodes that `peer` finds. Every resend uses `with_source`,
/// since the next node may not have cached the script. The outer error is why a node could not be reached.
pub async fn send<T: FromRedisValue>(
    mut node: StoreNode,
    command: Cmd,
    with_source: impl Fn() -> Cmd,
    peer: impl Fn(&str, Option<Slot>) -> Result<StoreNode, String>,
) -> Result<RedisResult<T>, String> {
    let mut connection = node.clone().connection().await?;
    let mut answer = command.query_async(&mut connection).await;
    for _ in 0..MAX_RESENDS {
        let Err(error) = &answer else { break };
        let is_moved = error.code() == Some("MOVED");
        if let Some((address, slot)) = error.redirect_node() {
            let address = node.redirect_target(address);
            let failed = |problem| format!("cluster node {address}: {problem}");
            node = peer(&address, Slot::new(slot).filter(|_| is_moved)).map_err(failed)?;
            connection = node.clone().connection().await.map_err(failed)?;
        }
        answer = match error.code() {
            Some("NOSCRIPT" | "MOVED") => with_source().query_async(&mut connection).await,
            // The slot is being migrated, so the redirect holds for this command only.
            Some("ASK") => {
                let mut asking = redis::pipe();
                asking.cmd("ASKING").ignore().add_command(with_source());
                asking.query_async(&mut connection).await.map(|(value,)| value)
            }
            _ => break,
        };
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use redis::cluster_routing::Slot;

    #[test]
    fn slots_follow_the_clusters_checksum() {
        assert_eq!(Some(Slot::for_key("p:v1:kind:{123456789}")), Slot::new(0x31c3));
    }
}

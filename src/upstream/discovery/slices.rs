//! A Service's `EndpointSlice` objects, and the addresses in them that may be sent new requests.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use serde::Deserialize;
use serde_json::value::RawValue;

/// A local copy of a Service's slices, by name.
pub struct EndpointSlices {
    slices: BTreeMap<String, EndpointSlice>,
    /// The `resourceVersion` that the copy is current to, and so the one to watch from.
    pub version: String,
}

#[derive(Deserialize)]
struct EndpointSliceList {
    metadata: ObjectMeta,
    items: Option<Vec<EndpointSlice>>,
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
struct EndpointSlice {
    metadata: ObjectMeta,
    endpoints: Option<Vec<SliceEndpoint>>,
    ports: Option<Vec<EndpointPort>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMeta {
    name: String,
    resource_version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SliceEndpoint {
    addresses: Vec<String>,
    #[serde(default)]
    conditions: EndpointConditions,
    target_ref: Option<ObjectMeta>,
}

#[derive(Default, Deserialize)]
struct EndpointConditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Deserialize)]
struct EndpointPort {
    name: Option<String>,
    #[serde(rename = "port")]
    number: Option<u16>,
}

impl EndpointSlices {
    /// Parses a list response.
    pub fn from_list(json: &[u8]) -> Result<Self, String> {
        let list: EndpointSliceList = serde_json::from_slice(json).map_err(|error| parse_error(&error))?;
        let slices = list.items.into_iter().flatten().map(|slice| (slice.metadata.name.clone(), slice));
        Ok(Self { slices: slices.collect(), version: list.metadata.resource_version })
    }

    /// Applies a watch event. Returns `false` if the slices must be listed again, as when the version is too old.
    pub fn apply(&mut self, event: &[u8]) -> Result<bool, String> {
        let WatchEvent { kind, object } = serde_json::from_slice(event).map_err(|error| parse_error(&error))?;
        if !matches!(kind, "ADDED" | "MODIFIED" | "DELETED" | "BOOKMARK") {
            return Ok(kind != "ERROR");
        }
        let slice: EndpointSlice = serde_json::from_str(object.get()).map_err(|error| parse_error(&error))?;
        self.version.clone_from(&slice.metadata.resource_version);
        match kind {
            "BOOKMARK" => {}
            "DELETED" => drop(self.slices.remove(&slice.metadata.name)),
            _ => drop(self.slices.insert(slice.metadata.name.clone(), slice)),
        }
        Ok(true)
    }

    /// One address for each Pod that is serving and not terminating. `port` is a name or a number.
    pub fn addresses(&self, port: Option<&str>) -> Result<Vec<SocketAddr>, String> {
        let (mut found, mut problem) = (Vec::new(), None);
        for slice in
            self.slices.values().filter(|slice| slice.endpoints.as_ref().is_some_and(|members| !members.is_empty()))
        {
            let Ok(number) = slice.port(port).map_err(|error| problem = Some(error)) else { continue };
            for SliceEndpoint { addresses, conditions, target_ref } in slice.endpoints.iter().flatten() {
                let is_serving =
                    conditions.serving.or(conditions.ready) != Some(false) && conditions.terminating != Some(true);
                let address =
                    addresses.first().and_then(|address| address.parse::<IpAddr>().ok()).filter(|_| is_serving);
                found.extend(
                    address.map(|address| (SocketAddr::new(address, number), target_ref.as_ref().map(|pod| &pod.name))),
                );
            }
        }
        // A dual-stack Pod is in two slices. IPv4 sorts first, so that address is the one kept.
        found.sort();
        let mut pods = HashSet::new();
        found.retain(|(_, pod)| pod.is_none_or(|pod| pods.insert(pod)));
        problem
            .filter(|_| found.is_empty())
            .map_or_else(|| Ok(found.iter().map(|(address, _)| *address).collect()), Err)
    }
}

impl EndpointSlice {
    fn port(&self, wanted: Option<&str>) -> Result<u16, String> {
        let ports = self.ports.as_deref().unwrap_or_default();
        let named = |name| ports.iter().find(|port| port.name.as_deref() == Some(name))?.number;
        let number = match (wanted, ports) {
            (Some(wanted), _) => wanted.parse().ok().or_else(|| named(wanted)),
            (None, [only]) => only.number,
            (None, _) => named("http"),
        };
        number.ok_or_else(|| {
            let known: Vec<_> = ports.iter().filter_map(|port| port.name.as_deref()).collect();
            format!(
                "the Service has no port named `{}`; set `port` to a number or one of: {}",
                wanted.unwrap_or("http"),
                known.join(", ")
            )
        })
    }
}

fn parse_error(error: &serde_json::Error) -> String {
    format!("the API server's answer cannot be read: {error}")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn slices_are_joined_and_each_serving_pod_counts_once() {
        let slice = |name, members| json!({"metadata": {"name": name}, "ports": [{"name": "api", "port": 80}], "endpoints": members});
        let member = |address, pod, conditions| json!({"addresses": [address], "targetRef": {"name": pod}, "conditions": conditions});
        let v4 = json!([
            member("10.0.0.1", "a", json!({})),
            member("10.0.0.2", "b", json!({"serving": true, "terminating": true})),
            member("10.0.0.3", "c", json!({"ready": false})),
        ]);
        let v6 = json!([member("fd00::1", "a", json!({})), member("fd00::4", "d", json!({"ready": true}))]);
        let list = json!({"metadata": {}, "items": [slice("6", v6), slice("4", v4), slice("none", json!(null))]});
        let mut slices = EndpointSlices::from_list(list.to_string().as_bytes()).unwrap();
        assert_eq!(format!("{:?}", slices.addresses(None).unwrap()), "[10.0.0.1:80, [fd00::4]:80]");
        assert!(slices.addresses(Some("http")).unwrap_err().ends_with("one of: api"));

        assert!(
            slices.apply(json!({"type": "DELETED", "object": slice("6", json!([]))}).to_string().as_bytes()).unwrap()
        );
        assert_eq!(format!("{:?}", slices.addresses(Some("81")).unwrap()), "[10.0.0.1:81]");
        assert!(!slices.apply(br#"{"type":"ERROR","object":{"code":410}}"#).unwrap());
    }
}

//! The interface between one layer of the stack and the next.

use futures_util::future::BoxFuture;

use super::{Call, error::Error, reply::Reply};

/// A reply that is being waited for, in a future that borrows nothing.
pub type ReplyFuture = BoxFuture<'static, Result<Reply, Error>>;

/// The rest of the stack, as a layer sees it. Cloning one clones an `Arc`.
///
/// It is `tower::Service` with a future that may borrow the handler, so that passing a request down clones and boxes
/// nothing. It has no `poll_ready`: backpressure is each pool's bounded queue, which unlike readiness can see who is
/// asking, and for what.
pub trait Handler<In = Call>: Clone + Send + Sync + 'static {
    /// Resolves at the reply's head. Dropping the future, or later the reply's body, cancels the request.
    fn handle(&self, request: In) -> impl Future<Output = Result<Reply, Error>> + Send;

    /// Like [`handle`](Self::handle), for a future that is to be spawned or stored.
    fn handle_owned(&self, request: In) -> ReplyFuture
    where
        In: Send + 'static,
    {
        let handler = self.clone();
        Box::pin(async move { handler.handle(request).await })
    }
}

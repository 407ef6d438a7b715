//! The one adapter between a layer's logic and tower.
//!
//! A layer is written as an `async fn`. [`Middleware::layer`] makes it a [`tower::Layer`], and what that builds is both a
//! [`tower::Service`] and a [`Handler`]. A layer calls the next as a `Handler`, so the layers nest in one future with
//! no box between them. It is boxed where it is entered as a `Service`, and where a layer must own the rest of it.

use std::{
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
};

use crate::call::{Call, Handler, ReplyFuture, error::Error, reply::Reply};

/// One step of the request path. It is given an `In`, and passes an `Out` to the rest of the stack.
///
/// A value is built for each worker and each policy snapshot, so it can hold settings as plain fields. State that is
/// shared among workers, or outlives a reload, is behind an `Arc` that the `App` or the `Snapshot` owns.
pub trait Middleware<In = Call, Out = In>: Clone + Send + Sync + 'static {
    /// Answers `request` itself, or calls `next` any number of times.
    ///
    /// The future may be dropped at any `await`, so whatever it takes must be released by a guard. It resolves at the
    /// reply's head: a guard that must last for a whole stream moves into `ReplyBody::on_end`.
    fn call(&self, request: In, next: &impl Handler<Out>) -> impl Future<Output = Result<Reply, Error>> + Send;

    fn layer(self) -> MiddlewareLayer<Self, In, Out> {
        MiddlewareLayer(self, PhantomData)
    }
}

/// A [`Middleware`] as a [`tower::Layer`].
pub struct MiddlewareLayer<M, In, Out>(M, PhantomData<fn(In) -> Out>);

impl<M: Clone, In, Out, S> tower::Layer<S> for MiddlewareLayer<M, In, Out> {
    type Service = Layered<M, Out, S>;

    fn layer(&self, next: S) -> Self::Service {
        Layered(Arc::new((self.0.clone(), next)), PhantomData)
    }
}

/// A [`Middleware`] on top of the rest of the stack.
pub struct Layered<M, Out, S>(Arc<(M, S)>, PhantomData<fn() -> Out>);

impl<M, Out, S> Clone for Layered<M, Out, S> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<M: Middleware<In, Out>, In, Out: 'static, S: Handler<Out>> Handler<In> for Layered<M, Out, S> {
    fn handle(&self, request: In) -> impl Future<Output = Result<Reply, Error>> + Send {
        let (middleware, next) = &*self.0;
        middleware.call(request, next)
    }
}

impl<M, In: Send + 'static, Out, S> tower::Service<In> for Layered<M, Out, S>
where
    Self: Handler<In>,
{
    type Response = Reply;
    type Error = Error;
    type Future = ReplyFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: In) -> ReplyFuture {
        self.handle_owned(request)
    }
}

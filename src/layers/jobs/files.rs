//! The Files API. A file goes to and from the disk a piece at a time. Its name is only ever text in its record.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::{HeaderValue, header};
use multer::{Constraints, Field, Multipart};
use serde_json::{Value, json};

use super::{
    Jobs,
    api::streamed_reply,
    invalid, now,
    storage::{Appender, Draft, Part, SizeLimit, blocking},
};
use crate::{
    call::{
        Authenticated, RequestBody, UploadPace,
        error::{Code, Error},
        reply::Reply,
        tenant::Owner,
    },
    protocol::headers,
    store::{JobKind, JobRecord},
};

/// OpenAI's limit is 200 MB.
const MAX_FILE_BYTES: u64 = 200 << 20;
/// The most that a form may have besides its file, which is also what the parser may hold.
const MAX_OVERHEAD_BYTES: u64 = 8 << 20;
const MAX_FIELD_BYTES: u64 = 256;
const MAX_NAME_BYTES: usize = 512;
/// Files are written and read in pieces of this size.
const PIECE_BYTES: usize = 128 << 10;

/// The fields of an upload, other than the file's content.
#[derive(Default)]
struct UploadForm {
    name: Option<String>,
    purpose: Option<String>,
    seconds_to_keep: Option<i64>,
}

pub async fn upload(jobs: &Arc<Jobs>, Authenticated { inbound, caller }: Authenticated) -> Result<Value, Error> {
    let sent = &inbound.head.headers;
    let boundary = headers::text(sent, &header::CONTENT_TYPE).and_then(|kind| multer::parse_boundary(kind).ok());
    let boundary =
        boundary.ok_or_else(|| invalid("an upload must be multipart/form-data, with `purpose` and `file`"))?;
    if sent.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
        return Err(invalid("an upload may not have a Content-Encoding"));
    }
    let declared = inbound.body.remaining().unwrap_or(0);
    if declared > MAX_FILE_BYTES + (64 << 10) {
        return Err(too_large());
    }
    let (mut record, limit) =
        (jobs.new_record(JobKind::File, &caller, sent), SizeLimit::for_submissions(&jobs.config()));
    let draft = Draft::begin(&jobs.storage, &record, declared, limit).await?;
    let (storage, id) = (jobs.storage.clone(), record.id.clone());
    let mut file = blocking(move || storage.appender(&id, Part::Content, |_| Ok(0))).await?;
    let form = read_form(inbound.body, boundary, &mut file, limit).await?;
    let name = form.name.ok_or_else(|| invalid("the form has no `file`"))?;
    check_purpose(form.purpose.as_deref())?;
    if file.len == 0 {
        return Err(invalid("the file is empty"));
    }
    file.sync().await?;
    describe(&mut record, &name, "batch", file.len, jobs.expiry(form.seconds_to_keep));
    jobs.storage.exclusively(move |_| draft.keep(&record).map(|()| record.object)).await
}

/// Makes `record` that of a file which is complete.
pub fn describe(record: &mut JobRecord, name: &str, purpose: &str, bytes: u64, expires: i64) {
    (record.is_open, record.expires) = (false, expires);
    record.object = json!({"id": record.id, "object": "file", "bytes": bytes, "created_at": now(), "expires_at": expires,
        "filename": name, "purpose": purpose, "status": "processed", "status_details": null});
}

async fn read_form(
    body: RequestBody,
    boundary: String,
    file: &mut Appender,
    limit: SizeLimit,
) -> Result<UploadForm, Error> {
    // The parser keeps whatever comes before a boundary or the end of a part's headers, however long that is.
    let unwritten = Arc::new(AtomicU64::new(0));
    let chunks = stream::try_unfold(
        (body, UploadPace::default(), unwritten.clone()),
        async |(mut body, mut pace, unwritten)| {
            // The parser reads for as long as there is anything to read, so it is made to wait after each chunk.
            tokio::task::yield_now().await;
            let chunk = pace.next(&mut body).await?;
            if unwritten.fetch_add(chunk.as_ref().map_or(0, Bytes::len) as u64, Relaxed) > MAX_OVERHEAD_BYTES {
                return Err(invalid("the form is malformed, or has too much besides its `file`"));
            }
            Ok(chunk.map(|chunk| (chunk, (body, pace, unwritten))))
        },
    );
    let sizes = multer::SizeLimit::new().per_field(MAX_FIELD_BYTES).for_field("file", MAX_FILE_BYTES);
    let (mut parts, mut form) =
        (Multipart::with_constraints(chunks, boundary, Constraints::new().size_limit(sizes)), UploadForm::default());
    while let Some(field) = parts.next_field().await.map_err(form_error)? {
        match field.name().unwrap_or_default() {
            "file" if form.name.is_some() => return Err(invalid("the form has more than one `file`")),
            "file" => {
                let name = field
                    .file_name()
                    .ok_or_else(|| invalid("`file` must be a file with a name; in curl, write `-F file=@NAME`"))?;
                form.name = Some(name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned());
                write_field(field, file, limit, &unwritten).await?;
            }
            "purpose" => check_purpose(Some(form.purpose.insert(field.text().await.map_err(form_error)?)))?,
            "expires_after[seconds]" => {
                let seconds = field.text().await.map_err(form_error)?.parse().ok().filter(|seconds| *seconds > 0);
                form.seconds_to_keep =
                    Some(seconds.ok_or_else(|| invalid("`expires_after[seconds]` must be a number above 0"))?);
            }
            "expires_after" => return Err(invalid("give `expires_after[seconds]`, in place of `expires_after`")),
            _ => {}
        }
    }
    Ok(form)
}

async fn write_field(
    mut field: Field<'_>,
    file: &mut Appender,
    limit: SizeLimit,
    unwritten: &AtomicU64,
) -> Result<(), Error> {
    let mut piece = BytesMut::new();
    while let Some(chunk) = field.chunk().await.map_err(form_error)? {
        unwritten.fetch_sub(chunk.len() as u64, Relaxed);
        piece.extend_from_slice(&chunk);
        if piece.len() >= PIECE_BYTES {
            file.append(piece.split().freeze(), limit).await?;
        }
    }
    file.append(piece.freeze(), limit).await
}

fn check_purpose(purpose: Option<&str>) -> Result<(), Error> {
    (purpose == Some("batch"))
        .then_some(())
        .ok_or_else(|| invalid("`purpose` must be `batch`; this gateway keeps no other files"))
}

fn form_error(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast().map_or_else(|_| invalid("the upload was cut short"), |error| *error)
        }
        multer::Error::FieldSizeExceeded { field_name: Some(name), .. } if name == "file" => too_large(),
        error => invalid(format!("the form is malformed: {:.200}", error.to_string())),
    }
}

fn too_large() -> Error {
    Error::new(Code::BodyTooLarge, "a file may have at most 200 MiB; split it into several batches")
}

pub async fn content(jobs: &Jobs, owner: Owner, id: &str) -> Result<Reply, Error> {
    download(jobs.storage.path(&jobs.storage.find(owner, JobKind::File, id).await?.id, Part::Content)).await
}

pub async fn download(path: PathBuf) -> Result<Reply, Error> {
    let file = Arc::new(blocking(move || Ok(File::open(path)?)).await?);
    let length = file.metadata()?.len();
    let pieces = (0..length).step_by(PIECE_BYTES).map(move |offset| (file.clone(), offset));
    let read = move |(file, offset): (Arc<File>, u64)| {
        blocking(move || {
            let mut piece = vec![0; usize::try_from(length - offset).unwrap_or(PIECE_BYTES).min(PIECE_BYTES)];
            file.read_exact_at(&mut piece, offset)?;
            Ok(piece.into())
        })
    };
    let mut reply = streamed_reply(stream::iter(pieces).then(read), Some(length));
    // So that no browser takes a caller's file for a page.
    let opaque = [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    reply.headers_mut().extend(opaque.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(reply)
}

/// The input of a batch that is open is hidden at once, and deleted when that has ended.
pub async fn delete(jobs: &Jobs, owner: Owner, id: &str) -> Result<Value, Error> {
    let id = id.to_owned();
    let deleted = jobs.storage.exclusively(move |storage| {
        let record = storage.find_now(owner, JobKind::File, &id)?;
        if storage.folder.is_open_input(&id)? {
            storage.folder.save_jobs(&[&JobRecord { expires: now(), ..record }], &[])?;
        } else {
            storage.delete(&[&id])?;
        }
        Ok(json!({"id": id, "object": "file", "deleted": true}))
    });
    deleted.await
}

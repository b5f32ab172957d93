//! Downloading one file into the cache.
//!
//! Data is appended to `<etag>.incomplete`, where a retry or a later process picks it up. The file
//! becomes a blob only after its size and hash have been checked.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::{RepoCache, open_or_create};
use super::client::{FileMetadata, HubClient};
use super::config::HubConfig;
use super::error::{HubError, HubResult};
use super::name::{HubName, is_hex};
use super::retry::{Backoff, POLL_INTERVAL, with_retries};
use crate::error::{Error, Result};
use crate::progress::{Monitor, Stage};

/// How many download timeouts another process may hold a lock for without receiving data. That
/// leaves it time for its own retries, and for hashing the file.
const LOCK_TIMEOUT_FACTOR: u32 = 10;
/// After a hash mismatch the file is downloaded once more, since resumed data may have been bad.
const MAX_DOWNLOADS: usize = 2;
const HASH_BUFFER_BYTES: usize = 1 << 20;

pub(super) struct Download<'a> {
    pub config: &'a HubConfig,
    pub cache: &'a RepoCache,
    pub name: &'a HubName,
    pub commit: &'a str,
    /// The file's path in the repository.
    pub path: &'a str,
    pub monitor: &'a Monitor,
}

impl Download<'_> {
    /// Adds the file to its commit's snapshot, and returns its path there.
    pub fn run(&self) -> HubResult<PathBuf> {
        let client = HubClient::new(self.config, self.name, self.monitor)?;
        let metadata = with_retries(self.monitor, || {
            client.file_metadata(self.commit, self.path)
        })?;
        let _lock = self.lock(&metadata)?;
        // The previous holder of the lock may have done the work.
        let snapshot_path = self.cache.snapshot_path(self.commit, self.path);
        if snapshot_path.is_file() {
            return Ok(snapshot_path);
        }
        if !self.has_blob(&metadata) {
            tracing::info!("downloading {}/{}", self.name.repository, self.path);
            self.download_blob(&client, &metadata)?;
        }
        self.cache.link(&metadata.etag, self.commit, self.path)?;
        Ok(snapshot_path)
    }

    /// Waits for the blob's lock, and meanwhile reports the progress of whoever holds it.
    fn lock(&self, metadata: &FileMetadata) -> HubResult<File> {
        let timeout = self
            .config
            .download_timeout
            .saturating_mul(LOCK_TIMEOUT_FACTOR);
        let mut last_len = None;
        let mut last_change = Instant::now();
        while last_change.elapsed() < timeout {
            if let Some(lock) = self.cache.try_lock(&metadata.etag)? {
                return Ok(lock);
            }
            let len = self.cache.incomplete_len(&metadata.etag);
            if last_len != Some(len) {
                last_len = Some(len);
                last_change = Instant::now();
                let total = metadata.size.unwrap_or(len);
                self.report_progress(len.min(total), total);
            }
            self.monitor.check()?;
            std::thread::sleep(POLL_INTERVAL);
        }
        let lock_path = self.cache.lock_path(&metadata.etag);
        Err(HubError::Permanent(format!(
            "another process holds {} and has downloaded nothing for {timeout:?}",
            lock_path.display()
        )))
    }

    fn has_blob(&self, metadata: &FileMetadata) -> bool {
        match self.cache.blob_path(&metadata.etag).metadata() {
            Ok(blob) => metadata.size.is_none_or(|size| size == blob.len()),
            Err(_) => false,
        }
    }

    fn download_blob(&self, client: &HubClient, metadata: &FileMetadata) -> HubResult<()> {
        let path = self.cache.incomplete_path(&metadata.etag);
        for _ in 0..MAX_DOWNLOADS {
            let mut partial = PartialFile::open(&path)?;
            self.receive_with_retries(client, metadata, &mut partial)?;
            let is_intact = partial.matches_etag(&metadata.etag, self.monitor)?;
            if is_intact {
                partial.persist(&self.cache.blob_path(&metadata.etag))?;
                return Ok(());
            }
            partial.discard()?;
        }
        let problem = "the data does not match the hub's checksum: check HF_ENDPOINT and any proxy";
        Err(HubError::Permanent(problem.into()))
    }

    /// Only attempts that get no further than an earlier one count towards the retry limit.
    fn receive_with_retries(
        &self,
        client: &HubClient,
        metadata: &FileMetadata,
        partial: &mut PartialFile,
    ) -> HubResult<()> {
        let mut backoff = Backoff::default();
        let mut furthest = partial.len;
        while let Err(error) = self.receive(client, metadata, partial) {
            if partial.len > furthest {
                furthest = partial.len;
                backoff = Backoff::default();
            }
            backoff.wait(error, self.monitor)?;
        }
        Ok(())
    }

    /// Makes one request for the rest of the file.
    fn receive(
        &self,
        client: &HubClient,
        metadata: &FileMetadata,
        partial: &mut PartialFile,
    ) -> HubResult<()> {
        let offset = match metadata.size {
            Some(size) if partial.len == size => return Ok(()),
            Some(size) if partial.len < size => partial.len,
            _ => 0,
        };
        let mut stream = client.open_file(self.commit, self.path, offset)?;
        let stream_end = stream.len.map(|len| stream.offset.saturating_add(len));
        let size = metadata.size.or(stream_end);
        // Checked before anything is overwritten, so that a login page cannot cost a partial file.
        if stream_end.is_some() && stream_end != size {
            return Err(wrong_size());
        }

        if stream.offset > 0 {
            tracing::info!("resuming at byte {}", stream.offset);
        }
        partial.truncate(stream.offset)?;
        self.report_progress(partial.len, size.unwrap_or(0));
        while let Some(chunk) = client.next_chunk(&mut stream)? {
            if size.is_some_and(|size| partial.len + chunk.len() as u64 > size) {
                partial.truncate(0)?;
                return Err(wrong_size());
            }
            partial.append(&chunk)?;
            self.monitor.advance(chunk.len());
        }
        if size.is_some_and(|size| partial.len < size) {
            let problem = "the connection closed before the end of the file";
            return Err(HubError::Transient(problem.into()));
        }
        Ok(())
    }

    fn report_progress(&self, done: u64, total: u64) {
        // Which files follow is not known, so a file's share grows with its size.
        let share = total as f64 / (total + (1 << 30)) as f64;
        self.monitor
            .begin_share(Stage::Downloading, total as usize, share);
        self.monitor.advance(done as usize);
    }
}

fn wrong_size() -> HubError {
    let problem =
        "the data has another size than the hub announced: check HF_ENDPOINT and any proxy";
    HubError::Permanent(problem.into())
}

/// A blob's `.incomplete` file.
struct PartialFile<'a> {
    path: &'a Path,
    file: File,
    len: u64,
}

impl<'a> PartialFile<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let mut file = open_or_create(path).map_err(Error::write(path))?;
        let len = file.seek(SeekFrom::End(0)).map_err(Error::read(path))?;
        Ok(Self { path, file, len })
    }

    fn truncate(&mut self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(Error::write(self.path))?;
        self.len = self
            .file
            .seek(SeekFrom::End(0))
            .map_err(Error::write(self.path))?;
        Ok(())
    }

    fn append(&mut self, data: &[u8]) -> Result<()> {
        self.file.write_all(data).map_err(Error::write(self.path))?;
        self.len += data.len() as u64;
        Ok(())
    }

    /// The hub's ETag is the SHA-256 of an LFS file, or the git object id of any other. A mirror's
    /// ETag of any other form cannot be checked, and is accepted.
    fn matches_etag(&mut self, etag: &str, monitor: &Monitor) -> Result<bool> {
        let mut hasher = if is_hex(etag, 64) {
            Context::new(&SHA256)
        } else if is_hex(etag, 40) {
            let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hasher.update(format!("blob {}\0", self.len).as_bytes());
            hasher
        } else {
            return Ok(true);
        };
        monitor.begin(Stage::Loading, self.len as usize);
        self.file.rewind().map_err(Error::read(self.path))?;
        let mut buffer = vec![0; HASH_BUFFER_BYTES];
        loop {
            monitor.pace()?;
            let count = self
                .file
                .read(&mut buffer)
                .map_err(Error::read(self.path))?;
            if count == 0 {
                break;
            }
            hasher.update(&buffer[..count]);
            monitor.advance(count);
        }
        let digest = hasher.finish();
        let hex: String = digest
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        Ok(hex.eq_ignore_ascii_case(etag))
    }

    fn persist(self, blob: &Path) -> Result<()> {
        // Without this, a power failure could leave a blob whose data never reached the disk.
        self.file.sync_all().map_err(Error::write(self.path))?;
        drop(self.file);
        fs::rename(self.path, blob).map_err(Error::write(blob))
    }

    fn discard(self) -> Result<()> {
        drop(self.file);
        fs::remove_file(self.path).map_err(Error::write(self.path))
    }
}

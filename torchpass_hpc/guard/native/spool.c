/* Takes the journal's records to the state directory, which may be full or hang.
 *
 * A record first goes into the spool, which is memory that the node's agent keeps. A thread of the worker
 * copies it from there, and the writer waits for that with a deadline. spool.py reads what has not arrived.
 */
#include "guard.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>

enum { PATIENCE = 5, KEPT_BYTES = 1 << 20, LARGEST_BACKLOG = 128 << 20, HIGH_DESCRIPTOR = 900 };

/* At the spool's start. The records follow. */
static struct header {
    int64_t token, kept, sent, written;
    int64_t settled; /* The changes before this place may have been made. */
    int64_t dropped; /* Records of this snapshot and earlier ones may be gone. */
    int64_t gap;     /* As in `shared`, for the rank's next process. */
} *header;
static int spool = -1, segment = -1;
static __thread int64_t own_end __attribute__((tls_model("initial-exec")));

static void raise_to(int64_t *place, int64_t value) {
    for (int64_t old; (old = *place) < value && !__sync_bool_compare_and_swap(place, old, value);) {
    }
}

/* False if the deadline has passed. */
static bool wait_while(uint32_t *word, uint32_t value, int64_t deadline) {
    struct timespec time = {deadline / SECOND, deadline % SECOND};
    return !syscall(SYS_futex, word, FUTEX_WAIT_BITSET, value, deadline ? &time : NULL, NULL, ~0) ||
           errno != ETIMEDOUT;
}
static void wake(uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX); }

/* Out of the way of the numbers that a shell script names. */
static int open_high(const char *path, int flags) {
    int fd = raw_open(path, flags, 0600), high = -1;
    if (fd < 0) return -1;
    for (int least = HIGH_DESCRIPTOR; least && high < 0; least /= 2)
        high = syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, least);
    raw_close(fd);
    return high;
}

static bool open_spool(void) {
    if (spool < 0) spool = open_high(shared->spool, O_RDWR | O_APPEND);
    long memory = spool < 0 || header ? -1
                                      : syscall(SYS_mmap, NULL, sizeof *header, PROT_READ | PROT_WRITE,
                                                MAP_SHARED, spool, 0L);
    if (memory != -1) header = (struct header *)memory;
    return spool >= 0 && header;
}

void forget_spool(int fd) {
    if (fd == spool) spool = -1;
    if (fd == segment) segment = -1;
}

bool is_spool_full(void) { return header && header->written - header->sent > LARGEST_BACKLOG; }

void add_to_spool(const struct iovec *parts, int count) {
    bool has_room = open_spool() && header->written - header->sent < 2 * LARGEST_BACKLOG;
    ssize_t size = 0, written = has_room ? syscall(SYS_writev, spool, parts, count) : -1;
    for (int part = 0; part < count; part++) size += parts[part].iov_len;
    if (written == size) return raise_to(&header->written, own_end = lseek(spool, 0, SEEK_CUR));
    raise_to(&shared->gap, shared->snapshot);
    if (header) raise_to(&header->gap, shared->snapshot);
    /* The next record would be read as the rest of this one. */
    if (written > 0) syscall(SYS_ftruncate, spool, lseek(spool, 0, SEEK_CUR) - written);
}

/* Returns whether the thread has answered. While the state directory fails, only an insistent caller waits.
 */
EXPORT bool tp_send(bool insists) {
    if (!header) return true;
    int error = errno;
    uint32_t ticket = ADD(shared->posted, 1) + 1, answered;
    int64_t deadline = read_clock(CLOCK_MONOTONIC) + PATIENCE * SECOND;
    bool waits = insists || !shared->failure;
    wake(&shared->posted);
    while (waits && (int32_t)((answered = ADD(shared->answered, 0)) - ticket) < 0)
        if (!(waits = wait_while(&shared->answered, answered, deadline))) shared->failure = ETIMEDOUT;
    raise_to(&header->settled, own_end);
    errno = error;
    return waits;
}

/* ---- The thread ---- */

static int begin_segment(void) {
    char name[128], path[PATH_MAX];
    int64_t time = read_clock(CLOCK_REALTIME);
    snprintf(name, sizeof name, "%lld-%lld-%s", (long long)time, (long long)shared->latest, shared->writer);
    if (!join(path, shared->journal, "/", name)) return fail(ENAMETOOLONG);
    make_parents(path, 0700);
    return open_high(path, O_WRONLY | O_CREAT | O_APPEND);
}

/* Returns an errno, or 0. What has failed is tried again with the next record. */
static int copy_records(void) {
    static char buffer[1 << 16];
    static int64_t done; /* Beyond `sent`, which is where a record begins. */
    static uint32_t number;
    struct stat status;
    int64_t end = header->written;
    if (end == header->sent) return 0;
    /* On a network file system, asking would flush the file, and the write tells anyway. */
    bool is_deleted = segment >= 0 && !shared->is_served && !raw_fstat(segment, &status) && !status.st_nlink;
    if (segment < 0 || is_deleted || shared->failure == ESTALE || (number != shared->segment && !done)) {
        if (segment >= 0) raw_close(segment);
        number = shared->segment, done = 0, segment = -1;
        if ((segment = begin_segment()) < 0) return errno;
    }
    for (int64_t left; (left = end - header->sent - done);) {
        long size = left < (long)sizeof buffer ? left : (long)sizeof buffer;
        size = open_spool() ? syscall(SYS_pread64, spool, buffer, size, header->sent + done) : -1;
        if (size <= 0 || (size = syscall(SYS_write, segment, buffer, size)) <= 0) return size ? errno : EIO;
        done += size;
    }
    header->sent = end, done = 0;
    return 0;
}

/* The latest records stay, in case the state directory is deleted. */
static void free_old_records(void) {
    static int64_t place, snapshot;
    if (header->sent - place < KEPT_BYTES) return;
    if (place > header->kept) header->dropped = snapshot, header->kept = place;
    syscall(SYS_fallocate, spool, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, sizeof *header,
            header->kept - sizeof *header);
    place = header->sent, snapshot = shared->latest;
}

static void *send_records(void *unused) {
    for (bool is_cached = false;;) {
        uint32_t posted = ADD(shared->posted, 0);
        if (posted != shared->answered) {
            shared->failure = copy_records();
            __atomic_store_n(&shared->answered, posted, __ATOMIC_SEQ_CST);
            wake(&shared->answered);
            free_old_records();
            is_cached = shared->is_served;
        } else if (!wait_while(&shared->posted, posted,
                               is_cached ? read_clock(CLOCK_MONOTONIC) + SECOND / 1000 : 0)) {
            tp_start_sending(segment), is_cached = false;
        }
    }
    return NULL;
}

EXPORT void tp_start_thread(void) {
    pthread_t thread;
    sigset_t all, own;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &own);
    if (!open_spool() || REAL(pthread_create)(&thread, NULL, send_records, NULL)) shared->failure = EAGAIN;
    sigprocmask(SIG_SETMASK, &own, NULL);
}

/* A file server's client may keep written data for half a minute, and it would be lost with the node. */
EXPORT void tp_start_sending(int fd) { syscall(SYS_sync_file_range, fd, 0L, 0L, SYNC_FILE_RANGE_WRITE); }

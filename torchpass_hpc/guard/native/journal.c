/* Writes down each change to a file before it is made, with what it takes to undo it. changes.py reads this.
 */
#include "guard.h"

enum { LARGEST_INLINE = 1 << 20, LONGEST_APPEND = 1 << 16, SAMPLE = 256 };
enum { NEW_FILES = 1 << 12, ALWAYS_KEPT = 1 << 14 };
enum { IS_LOST = 1, IS_LINK = 2, IS_UNSEEN = 4, IS_MAPPED = 8, IS_READ = 16, IS_SIGNAL = 32, IS_WHOLE = 64 };

/* Followed by the path, another path, the old content, and the start of the new. */
struct record {
    uint32_t change, flags, mode, path_size, other_size, old_size, new_size, step;
    int64_t snapshot, born, time, offset, length, file_size;
};

/* The snapshot after which this thread began. A rollback to that one or an earlier one starts it again. */
__thread int64_t born = NO_SNAPSHOT;

/* Only a cache: whatever is UNKNOWN is looked up at the next write. */
static struct descriptor {
    enum { UNKNOWN, IGNORED, FOLLOWED } state;
    bool appends, reads, is_stream;
    int64_t made_after; /* Undoing the file's creation undoes all writes since that snapshot. */
    int64_t held_after;
    off_t end;
    uint64_t device, inode;
} descriptors[MOST_DESCRIPTORS];
static int highest;
static uint32_t generation;

/* Also a cache. No rollback needs the content of a file that has come and gone between two snapshots. */
static struct new_file {
    uint64_t device, inode;
    int64_t snapshot, generation;
} new_files[NEW_FILES];
static int64_t noted_at;

static bool is_native(const char *path) { return flags_of(path) & NATIVE && !has_mapping(path); }

/* A journal that cannot be written costs the undoing, never the script's own write. */
static void spool(struct record record, const char *path, const char *other, const void *old,
                  const void *new) {
    int error = errno;
    record.snapshot = shared->snapshot, record.time = noted_at = read_clock(CLOCK_REALTIME);
    record.step = shared->step;
    if (record.change != SNAPSHOT) is_holding = false;
    /* A rename onto such a file stays along with the removal of that file, or the name would be lost. */
    bool is_onto_native = record.change == RENAME && is_native(other) && !has_mapping(path);
    record.born = !(record.flags & IS_MAPPED) && (is_native(path) || is_onto_native) ? NO_SNAPSHOT : born;
    record.path_size = strlen(path), record.other_size = strlen(other);
    if ((record.change > CREATE && record.change <= RENAME) || record.change == RESIZE ||
        record.flags & IS_UNSEEN || (record.change == WRITE && record.offset != record.file_size))
        shared->does_more = true;
    if (record.old_size && is_spool_full()) record.old_size = 0, record.flags |= IS_LOST;
    struct iovec parts[] = {{&record, sizeof record},
                            {(void *)path, record.path_size},
                            {(void *)other, record.other_size},
                            {(void *)old, record.old_size},
                            {(void *)new, record.new_size}};
    add_to_spool(parts, 5);
    ADD(shared->journalled, 1 + (record.old_size + record.new_size) / 1024);
    errno = error;
}

static void add(struct record record, const char *path, const char *other, const void *old, const void *new) {
    spool(record, path, other, old, new);
    tp_send(false);
}

/* Fills in `old_size`, or IS_LOST. The caller frees the result. */
static void *read_old(int fd, off_t offset, off_t length, struct record *record) {
    if (length <= 0) return NULL;
    char link[40];
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    /* Closing a second descriptor would drop the process's locks on the file, so only where it must be. */
    int readable =
        (syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? raw_open(link, O_RDONLY, 0) : fd;
    void *old = length <= LARGEST_OVERWRITE ? malloc(length) : NULL;
    if (old && syscall(SYS_pread64, readable, old, length, offset) == length)
        record->old_size = length;
    else
        record->flags |= IS_LOST;
    if (readable != fd) raw_close(readable);
    return old;
}

void journal_name(enum change change, const char *path, const char *other) {
    if (is_journalling()) add((struct record){.change = change}, path, other, NULL, NULL);
}

/* For writes that need no record. A later run must know until when this one has been changing files. */
void note_activity(void) {
    if (read_clock(CLOCK_REALTIME) - noted_at > SECOND / 2) journal_name(SNAPSHOT, "", "");
}

/* When a file was last written, or a folder made. Not every file system knows the latter. */
static int64_t written_at(int folder, const char *path, const struct stat *status, bool is_making) {
    struct statx found;
    int64_t changed = status->st_mtim.tv_sec * SECOND + status->st_mtim.tv_nsec;
    if (!S_ISDIR(status->st_mode)) return S_ISREG(status->st_mode) && status->st_size ? changed : 0;
    if (!syscall(SYS_statx, folder, path, 0, STATX_BTIME, &found) && found.stx_mask & STATX_BTIME)
        return found.stx_btime.tv_sec * SECOND + found.stx_btime.tv_nsec;
    return is_making ? changed : 0;
}

static void look_for_unnoted(int folder, const char *path, bool is_making) {
    char full[PATH_MAX];
    struct stat status;
    if (!is_journalling() || !shared->unnoted_until) return;
    int error = errno;
    if (!raw_stat(folder, path, &status, 0)) {
        int64_t time = written_at(folder, path, &status, is_making);
        uint32_t is_folder = S_ISDIR(status.st_mode), known = is_folder ? EXPLAINED | CREATED : EXPLAINED;
        if (shared->unnoted_from <= time && time <= shared->unnoted_until &&
            resolve(folder, path, true, full) && !(flags_of(full) & known) && !below(shared->journal, full))
            set_flags(full, is_folder ? EXPLAINED | UNNOTED : EXPLAINED, 0), note('U', full, "");
    }
    errno = error;
}

/* Before a step reads, seeks or adds to a file. An empty one is a flag, which says the same to a replay. */
void note_if_unexplained(int folder, const char *path) { look_for_unnoted(folder, path, false); }

/* For a mkdir that has found it there. It then succeeds, so that the job stops by name after the step. */
bool is_unnoted_folder(const char *path) {
    look_for_unnoted(AT_FDCWD, path, true);
    return flags_of(path) & UNNOTED && !set_flags(path, 0, UNNOTED);
}

/* In nanoseconds, by the file system's own clock: from the file's creation until it was last linked. */
EXPORT int64_t tp_age(const char *path) {
    struct statx found;
    if (syscall(SYS_statx, AT_FDCWD, path, 0, STATX_BTIME | STATX_MTIME | STATX_CTIME, &found)) return -1;
    struct statx_timestamp made = found.stx_mask & STATX_BTIME ? found.stx_btime : found.stx_mtime;
    int64_t seconds = found.stx_ctime.tv_sec - made.tv_sec + !made.tv_nsec; /* Some round to a second. */
    return seconds * SECOND + found.stx_ctime.tv_nsec - made.tv_nsec;
}

static bool link_into(const char *folder, const char *path, char *other) {
    char name[64];
    snprintf(name, sizeof name, "%lld-%lld-%d", (long long)shared->snapshot,
             (long long)read_clock(CLOCK_REALTIME), getpid());
    return join(other, folder, "/", name) && !syscall(SYS_linkat, AT_FDCWD, path, AT_FDCWD, other, 0);
}

/* A link cannot leave its file system. There the highest folder that allows it gets a trash of its own, since
 * the script can neither remove nor rename that one. */
static bool link_into_trash(const char *path, uint64_t device, char *other) {
    char folder[PATH_MAX];
    struct stat status;
    if (device == shared->device && join(folder, shared->trash, "/", "") &&
        (make_parents(folder, 0700), link_into(shared->trash, path, other)))
        return true;
    for (const char *slash = path; slash; slash = strchr(slash + 1, '/')) {
        *(char *)mempcpy(folder, path, slash + 1 - path) = 0;
        if (raw_lstat(folder, &status) || status.st_dev != device) continue;
        if (!join(folder, folder, TRASH_PREFIX, shared->trash_name)) break;
        syscall(SYS_mkdirat, AT_FDCWD, folder, 0700);
        if (raw_lstat(folder, &status) || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) continue;
        keep_absence(folder);
        if (link_into(folder, path, other)) {
            if (!(flags_of(folder) & TRASH) && !set_flags(folder, TRASH, 0)) note('T', folder, "");
            return true;
        }
        syscall(SYS_unlinkat, AT_FDCWD, folder, AT_REMOVEDIR);
    }
    return false;
}

/* Whether this thread is about to replace a file that it has just read, as one does with a counter. */
static __thread bool is_update __attribute__((tls_model("initial-exec")));

/* `path` is as the caller has given it, so that reading costs no further call. */
void note_use(const char *path, bool writes) {
    static __thread uint32_t lately_read[8] __attribute__((tls_model("initial-exec")));
    uint32_t hash = 1;
    while (path && *path) hash = hash * 16777619 ^ *path++;
    is_update = writes && lately_read[hash % 8] == hash;
    if (!writes || is_update) lately_read[hash % 8] = writes ? 0 : hash;
}

/* A small file goes into the journal. A large one gets a second name in a trash, which copies nothing. */
static bool keep_content(struct record record, const char *path, const struct stat *status, bool may_link) {
    record.mode = status->st_mode, record.file_size = status->st_size;
    char other[PATH_MAX] = "";
    void *old = NULL;
    struct new_file *known = &new_files[status->st_ino % NEW_FILES];
    struct new_file if_new = {status->st_dev, status->st_ino, shared->snapshot, shared->generation};
    move_recent(path, NULL);
    if (S_ISLNK(status->st_mode)) {
        record.flags |= read_link(path, other) ? IS_LINK : IS_LOST;
    } else if (status->st_size > ALWAYS_KEPT && !memcmp(known, &if_new, sizeof if_new)) {
        record.flags |= IS_LOST;
    } else if (status->st_size > LARGEST_INLINE && may_link && link_into_trash(path, status->st_dev, other)) {
        ADD(shared->trashed, 1);
    } else {
        int fd = raw_open(path, O_RDONLY, 0);
        old = read_old(fd, 0, status->st_size, &record);
        raw_close(fd);
        *other = 0;
    }
    if (is_update) record.flags |= IS_READ, is_update = false;
    add(record, path, other, old, NULL);
    free(old);
    return *other;
}

void journal_removal(const char *path) {
    struct stat status;
    if (!is_journalling() || raw_lstat(path, &status)) return;
    if (S_ISDIR(status.st_mode))
        add((struct record){.change = RMDIR, .mode = status.st_mode}, path, "", NULL, NULL);
    else if (S_ISREG(status.st_mode) || S_ISLNK(status.st_mode))
        keep_content((struct record){.change = UNLINK}, path, &status, true);
}

static struct descriptor *look_at(int fd) {
    static struct descriptor out_of_range = {IGNORED};
    if (fd < 0 || fd >= MOST_DESCRIPTORS) return &out_of_range;
    struct descriptor *known = &descriptors[fd];
    if (known->state != UNKNOWN) return known;
    char path[PATH_MAX];
    struct stat status;
    int error = errno, flags = syscall(SYS_fcntl, fd, F_GETFL);
    bool is_file = flags >= 0 && flags & O_ACCMODE && !raw_fstat(fd, &status) && S_ISREG(status.st_mode) &&
                   status.st_nlink;
    for (int stream = 0; is_file && stream < 4; stream += 2)
        is_file = status.st_dev != shared->streams[stream] || status.st_ino != shared->streams[stream + 1];
    is_file = is_file && path_of(fd, path) && is_guarded(path);
    *known = (struct descriptor){IGNORED, flags & O_APPEND, flags & O_RDWR, false, NO_SNAPSHOT, NO_SNAPSHOT};
    if (is_file) known->end = status.st_size, known->device = status.st_dev, known->inode = status.st_ino;
    if (is_file) known->state = FOLLOWED;
    if (fd > highest) highest = fd;
    errno = error;
    return known;
}

bool is_followed(int fd) { return is_journalling() && look_at(fd)->state == FOLLOWED; }

int64_t made_after(int fd) { return is_followed(fd) ? descriptors[fd].made_after : NO_SNAPSHOT; }

void forget_descriptor(int fd) {
    if (fd >= 0 && fd < MOST_DESCRIPTORS) descriptors[fd].state = UNKNOWN;
    forget_spool(set_used(fd, UNUSED));
}

int journal_open(const char *path, int flags, mode_t mode) {
    struct stat status;
    bool is_there = !raw_lstat(path, &status),
         is_emptied = is_there && S_ISREG(status.st_mode) && flags & O_TRUNC;
    if (is_there && flags & O_CREAT && flags & O_EXCL) {
        if (!is_forgiven(path)) return fail(EEXIST);
        flags = (flags & ~O_EXCL) | O_TRUNC, is_emptied = true;
    }
    struct record record = {.change = is_there ? REPLACE : CREATE, .flags = flags & O_APPEND ? 0 : IS_WHOLE};
    if (!is_there && flags & O_CREAT && is_journalling()) add(record, path, "", NULL, NULL);
    /* The trash keeps the old inode, so the path gets a new one, which nobody must be able to tell. */
    bool may_link =
        is_emptied && status.st_nlink == 1 && status.st_uid == geteuid() && status.st_mode & S_IWUSR;
    if (is_emptied && keep_content(record, path, &status, may_link) && !raw_unlink(path)) {
        int fd = raw_open(path, O_WRONLY | O_CREAT, 0600);
        syscall(SYS_fchown, fd, -1, status.st_gid);
        syscall(SYS_fchmod, fd, status.st_mode & 07777);
        raw_close(fd);
    }
    int fd = REAL(openat)(AT_FDCWD, path, flags, mode);
    forget_descriptor(fd);
    if (fd < 0 || (is_there && !is_emptied) || flags & O_APPEND) return fd;
    struct descriptor *known = look_at(fd);
    known->made_after = shared->snapshot, shared->does_more = true;
    if (known->state == FOLLOWED && born >= shared->snapshot)
        new_files[known->inode % NEW_FILES] =
            (struct new_file){known->device, known->inode, shared->snapshot, shared->generation};
    return fd;
}

void journal_resize(int fd, off_t length) {
    char path[PATH_MAX];
    struct stat status;
    if (!is_followed(fd) || raw_fstat(fd, &status) || !path_of(fd, path)) return;
    descriptors[fd].end = length;
    move_recent(path, NULL);
    if (descriptors[fd].made_after == shared->snapshot) return;
    struct record record = {.change = RESIZE, .offset = length, .file_size = status.st_size};
    void *old = read_old(fd, length, status.st_size - length, &record);
    add(record, path, "", old, NULL);
    free(old);
}

/* `old` points into the mapping. With none, the record only says that those bytes were writable until now. */
void journal_mapped(const char *path, uint64_t inode, int64_t offset, const void *old, int64_t length) {
    struct stat status;
    if (!is_guarded(path) || raw_lstat(path, &status) || status.st_ino != inode || offset >= status.st_size)
        return;
    if (length > status.st_size - offset) length = status.st_size - offset;
    bool is_lost = old && length > LARGEST_OVERWRITE;
    spool((struct record){.change = WRITE,
                          .flags = IS_MAPPED | IS_READ | (is_lost ? IS_LOST : 0),
                          .offset = offset,
                          .length = length,
                          .file_size = status.st_size,
                          .old_size = old && !is_lost ? length : 0},
          path, "", old, NULL);
}

/* ---- Lines that a rollback could not cut away, and that must not be written again ---- */

struct repeat {
    uint32_t size, done, is_exact;
    char text[];
};

static struct repeat *repeat_in(const char *path) {
    struct entry *entry = shared->repeats ? tp_entry(path, false) : NULL;
    return entry && entry->repeated ? (struct repeat *)(shared->notes + entry->repeated) : NULL;
}

/* How much of the data's start is in the file already. The script's own lines are counted, since they may
 * hold the time. A background writer's are compared, since its first ones may be older than the snapshot. */
static size_t repeated_length(struct repeat *repeat, const char *data, size_t length) {
    size_t skipped = 0;
    /* Binary records have no lines, and a time or a checksum in one may hold a newline by chance. */
    if (!repeat->is_exact && memchr(repeat->text, 0, repeat->size)) {
        skipped = repeat->size - repeat->done < length ? repeat->size - repeat->done : length;
        repeat->done += skipped;
    }
    while (skipped < length && repeat->done < repeat->size) {
        const char *text = repeat->text + repeat->done, *end = memchr(data + skipped, '\n', length - skipped);
        size_t left = repeat->size - repeat->done, line = end ? end + 1 - (data + skipped) : length - skipped;
        const char *found =
            repeat->is_exact ? memmem(text, left, data + skipped, line) : memchr(text, '\n', left);
        if (repeat->is_exact) {
            if (!found) break;
            repeat->done = found + line - repeat->text;
        } else if (!found) {
            repeat->done += line = line < left ? line : left;
        } else if (end) {
            repeat->done = found + 1 - repeat->text;
        }
        skipped += line;
    }
    return skipped;
}

bool is_forgiven(const char *path) {
    return shared->repeats && flags_of(path) & REPEATED && !set_flags(path, 0, REPEATED);
}

struct emptying {
    const char *folder;
    dev_t device;
    int count;
};

static int delete_from(const char *name, void *context) {
    char path[PATH_MAX];
    struct emptying *trash = context;
    struct emptying inner = {path, trash->device};
    struct stat status;
    if (!join(path, trash->folder, "/", name) || raw_lstat(path, &status) || status.st_dev != trash->device)
        return 0;
    if (S_ISDIR(status.st_mode)) each_name(path, delete_from, &inner);
    trash->count += inner.count + !raw_unlink(path);
    return 0;
}

/* The name is that of a rank's trash, or of a note with the path of a hidden one. See wire/leftovers.py. */
static int empty_trash(const char *name, void *context) {
    char path[PATH_MAX], noted[PATH_MAX] = "";
    struct emptying *parent = context, trash = {path, parent->device};
    if (!join(path, parent->folder, "/", name)) return 0;
    if (strstr(name, ".path")) {
        int fd = raw_open(path, O_RDONLY, 0);
        syscall(SYS_read, fd, noted, sizeof noted - 1);
        raw_close(fd);
        const char *last = strrchr(trash.folder = noted, '/');
        if (!last || strncmp(last + 1, TRASH_PREFIX, strlen(TRASH_PREFIX))) return 0;
    }
    each_name(trash.folder, delete_from, &trash);
    parent->count += trash.count;
    return 0;
}

/* After a call has failed for that descriptor, or for that new path if there is one.
 * Any rank may have deleted the last checkpoint to have room for the next. */
bool makes_room(int fd, const char *path) {
    char folder[PATH_MAX];
    int error = errno;
    if (!is_journalling() || (error != ENOSPC && error != EDQUOT)) return false;
    struct stat status = {0};
    if (path) strrchr(strcpy(folder, path), '/')[1] = 0;
    path ? raw_lstat(folder, &status) : raw_fstat(fd, &status);
    struct emptying trash = {strcpy(folder, shared->trash), status.st_dev};
    *strrchr(folder, '/') = 0;
    each_name(folder, empty_trash, &trash);
    *strrchr(folder, '/') = 0;
    delete_from("withdrawn", &trash); /* See wire/withdrawn.py. The replay is making those files again. */
    if (join(folder, folder, "/", "setup/leftovers")) each_name(folder, empty_trash, &trash);
    for (const char *next = shared->notes; *next; next = strchr(strchr(next, 0) + 1, 0) + 1)
        if (*next == 'T') trash.folder = next + 1, each_name(trash.folder, delete_from, &trash);
    errno = error;
    return trash.count;
}

/* ---- Writes ---- */

static ssize_t plain_write(int fd, const void *data, size_t length, off_t offset) {
    ssize_t written;
    do written = offset < 0 ? REAL(write)(fd, data, length) : REAL(pwrite)(fd, data, length, offset);
    while (written < 0 && (makes_room(fd, NULL) || (errno == EBADF && make_writable(fd))));
    return written;
}

static ssize_t remembered_write(int fd, const void *data, size_t length, off_t offset) {
    ssize_t written = plain_write(fd, data, length, offset);
    if (written > 0 && offset < 0)
        remember(fd, descriptors[fd].made_after != shared->snapshot, descriptors[fd].device,
                 descriptors[fd].inode, data, written, lseek(fd, 0, SEEK_CUR));
    return written;
}

/* An offset of -1 means the descriptor's own. */
ssize_t journal_write(int fd, const void *data, size_t length, off_t offset) {
    char path[PATH_MAX];
    struct stat status;
    if (!length || !is_followed(fd)) return plain_write(fd, data, length, offset);
    struct descriptor *known = &descriptors[fd];
    if (known->made_after == shared->snapshot) {
        known->end = -1;
        ssize_t written = remembered_write(fd, data, length, offset);
        return note_activity(), written;
    }
    off_t place = offset < 0 ? lseek(fd, 0, SEEK_CUR) : offset;
    if (place < 0 || !path_of(fd, path)) {
        forget_descriptor(fd);
        return plain_write(fd, data, length, offset);
    }
    struct repeat *repeat = known->appends || (offset < 0 && place == known->end) ? repeat_in(path) : NULL;
    size_t skipped = repeat ? repeated_length(repeat, data, length) : 0;
    if (skipped) {
        ssize_t more =
            skipped < length ? journal_write(fd, (const char *)data + skipped, length - skipped, offset) : 0;
        return skipped + (more < 0 ? 0 : more);
    }
    if (known->appends) {
        /* Others may have appended since, so the offset is the least that it can be. */
        add((struct record){.change = APPEND,
                            .offset = known->end,
                            .length = length,
                            .new_size = length > LONGEST_APPEND ? SAMPLE : length},
            path, "", NULL, data);
        ssize_t written = remembered_write(fd, data, length, offset);
        if (written > 0 && offset < 0) known->end = lseek(fd, 0, SEEK_CUR);
        return written;
    }
    /* On a network file system, asking for the size would flush the file. */
    off_t size = place == known->end && offset < 0 ? place : raw_fstat(fd, &status) ? 0 : status.st_size;
    struct record record = {.change = WRITE,
                            .flags = known->reads ? IS_READ : 0,
                            .offset = place,
                            .length = length,
                            .file_size = size,
                            .new_size = length < SAMPLE ? length : SAMPLE};
    void *old = read_old(fd, place, (off_t)length < size - place ? (off_t)length : size - place, &record);
    add(record, path, "", old, data);
    free(old);
    ssize_t written = remembered_write(fd, data, length, offset);
    known->end = written > 0 && place + written > size ? place + written : size;
    return written;
}

/* stdio writes without passing through this library. Its descriptor's offset shows afterwards how far. */
void follow_stream(int fd) {
    if (!is_followed(fd)) return;
    struct stat status;
    struct descriptor *known = &descriptors[fd];
    note_unseen_writes(fd);
    known->is_stream = true;
    if ((known->end < 0 || known->appends) && !raw_fstat(fd, &status)) known->end = status.st_size;
}

void note_unseen_writes(int fd) {
    char path[PATH_MAX];
    if (!is_journalling() || fd < 0 || fd >= MOST_DESCRIPTORS) return;
    struct descriptor *known = &descriptors[fd];
    if (known->state == FOLLOWED && known->made_after == shared->snapshot) note_activity();
    if (known->state != FOLLOWED || !known->is_stream) return;
    int error = errno;
    off_t end = lseek(fd, 0, SEEK_CUR);
    if (known->made_after != shared->snapshot && known->end >= 0 && end > known->end && path_of(fd, path))
        add(
            (struct record){
                .change = APPEND, .flags = IS_UNSEEN, .offset = known->end, .length = end - known->end},
            path, "", NULL, NULL);
    if (end > known->end) known->end = end;
    errno = error;
}

/* In a child process that has outlived a takeover or a rollback. Python does the same for the worker. */
void catch_up(void) {
    if (!shared || generation == shared->generation) return;
    int error = errno;
    struct stat status;
    generation = shared->generation;
    tp_leave_view();
    for (int fd = 0; fd <= highest; fd++) {
        if (descriptors[fd].state == FOLLOWED && !raw_fstat(fd, &status) &&
            lseek(fd, 0, SEEK_CUR) > status.st_size)
            lseek(fd, 0, SEEK_END);
        descriptors[fd].state = UNKNOWN;
    }
    errno = error;
}

static int add_if_written(const char *number, void *list) {
    int *found = list, fd = atoi(number);
    if (fd < MOST_DESCRIPTORS && descriptors[fd].state == FOLLOWED && syscall(SYS_fcntl, fd, F_GETFD) < 0)
        forget_descriptor(fd);
    if (look_at(fd)->state == FOLLOWED) found[++*found] = fd;
    return *found == 4095;
}

/* Fills 4096 places with a count, and the descriptors that are open for writing to guarded files. */
EXPORT void tp_list_written(int *list) { *list = 0, each_name("/proc/self/fd", add_if_written, list); }

/* Tells a replacement that the files which were being written until now are whole. */
EXPORT void tp_note_snapshot(void) { journal_name(SNAPSHOT, "", ""); }

EXPORT void tp_note_signal(void) {
    if (is_journalling()) add((struct record){.change = SNAPSHOT, .flags = IS_SIGNAL}, "", "", NULL, NULL);
}

/* A task has left the file open. Its changes since the snapshot count as those of a process born then. */
EXPORT void tp_note_held(int fd, int64_t process_born) {
    char path[PATH_MAX];
    if (!is_followed(fd) || !path_of(fd, path)) return;
    struct descriptor *known = &descriptors[fd];
    if (known->held_after == shared->snapshot) return;
    known->held_after = shared->snapshot;
    int64_t own = born;
    born = process_born;
    if (known->made_after == shared->snapshot && !known->reads) { /* Its lines so far have no records. */
        known->made_after = NO_SNAPSHOT, known->end = lseek(fd, 0, SEEK_CUR);
        add((struct record){.change = APPEND, .flags = IS_UNSEEN, .length = known->end}, path, "", NULL,
            NULL);
    }
    journal_name(SNAPSHOT, "", path);
    born = own;
}

EXPORT void tp_mark(int64_t snapshot) {
    bool is_later = snapshot != shared->snapshot;
    born = INT64_MAX;
    catch_up();
    mark_mappings(snapshot);
    if (snapshot != NO_SNAPSHOT) shared->latest = snapshot;
    shared->snapshot = snapshot;
    if (is_later) tp_close_mappings();
}

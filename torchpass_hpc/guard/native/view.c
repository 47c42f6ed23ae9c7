/* Notes what an original's set-up finds, and gives a replacement's the same, with private copies to change.
 *
 * Folders are always real ones. A private copy of /a/b is PRIVATE_FOLDER/a/b. Paths have been resolved.
 */
#include "guard.h"

enum { LARGEST_COPY = 64 << 20, MOST_LISTINGS = 128 };

/* ---- The original ---- */

static bool is_installed(const char *path) {
    return strstr(path, "/lib/python3") || strstr(path, "-packages/");
}

static const char *last_part(const char *path) {
    const char *end = path + strlen(path);
    while (end > path && end[-1] == '/') end--;
    while (end > path && end[-1] != '/') end--;
    return end;
}

/* A name is in the table by its last part too, which spares most lookups the cost of resolving it. */
void note_lookup(int folder, const char *path, bool follows, bool is_found) {
    char full[PATH_MAX], name[NAME_MAX + 1];
    if (!in_mode(RECORDING) || !path || (!is_found && errno != ENOENT) || is_installed(path)) return;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(last_part(path), "/"), last_part(path));
    if ((is_found && !(flags_of(name) & MISSED)) || !resolve(folder, path, follows, full)) return;
    int error = errno;
    if (!is_found && !set_flags(name, MISSED, 0) && !set_flags(full, MISSED, 0)) note('M', full, "");
    if (is_found && flags_of(full) & MISSED && !set_flags(full, 0, MISSED)) note('F', full, "");
    errno = error;
}

/* Should this replacement be killed half way through a copy, the next one must not take that for whole. */
static void list_for_successor(const char *path) {
    char list[PATH_MAX];
    int fd = join(list, shared->private_folder, "/", ".made")
                 ? raw_open(list, O_WRONLY | O_CREAT | O_APPEND, 0600)
                 : -1;
    syscall(SYS_write, fd, path, strlen(path) + 1);
    raw_close(fd);
}

void note_made(const char *path) {
    bool is_noted = in_mode(NOTING_READS) || (in_mode(UP) && !(inherited_flags(path) & OWN));
    if (is_noted && !set_flags(path, OWN, GONE | PRIVATE)) {
        note('C', path, "");
        if (inherited_flags(path) & NEW_DISK) list_for_successor(path);
    }
    if (in_mode(RECORDING) && !in_mode(UP) && !set_flags(path, CREATED, 0)) note('C', path, "");
}

void note_removed(const char *path) {
    if ((flags_of(path) & (CREATED | REMOVED)) == CREATED && !set_flags(path, REMOVED, 0))
        note('R', path, "");
    set_flags(path, 0, OWN);
}

static int add_name(const char *name, void *names) { return !join(names, names, "/", name); }

/* ---- The replacement ---- */

static const char *private_path(const char *path, char *buffer) {
    return join(buffer, shared->private_folder, "", path) ? buffer : "";
}

static const char *public_path(const char *path) {
    size_t length = strlen(shared->private_folder);
    return length && !strncmp(path, shared->private_folder, length) && path[length] == '/' ? path + length
                                                                                           : NULL;
}

static bool is_own(const char *path) {
    return inherited_flags(path) & (OWN | NEW_DISK) && !(flags_of(path) & PRIVATE);
}

/* Whether the view lacks it though it may be there. `counts` uses up one of the original's failed lookups. */
static bool is_hidden(const char *path, bool counts) {
    struct entry *entry = tp_entry(path, false);
    if (!entry || (entry->flags & PRIVATE && !(entry->flags & ALIAS))) return false;
    if (entry->flags & GONE) return true;
    if (!in_mode(HIDING) || entry->misses <= 0 || inherited_flags(path) & (OWN | NEW_DISK)) return false;
    if (counts) ADD(entry->misses, -1);
    return true;
}

/* For a call that makes it: also what the original's set-up made counts as not there yet. */
static bool is_free(const char *path) {
    uint32_t flags = flags_of(path);
    bool is_awaited =
        in_mode(HIDING) && flags & CREATED && (!(flags & PRIVATE) || flags & ALIAS) && !is_own(path);
    return is_hidden(path, false) || is_awaited || (!(flags & PRIVATE) && !exists(path));
}

static int reveal(const char *path, uint32_t flags) {
    struct entry *entry = tp_entry(path, false);
    if (entry) entry->misses = 0;
    return set_flags(path, flags, GONE | ALIAS | PRIVATE | CREATED | UNLISTED | APPENDED);
}

static int mark_gone(const char *path) {
    if (in_mode(NOTING_READS)) note('G', path, "");
    return set_flags(path, GONE, PRIVATE | ALIAS);
}

/* Empties its place in the private folder. */
static const char *clear_private(const char *path, char *buffer) {
    make_parents(private_path(path, buffer), 0700);
    raw_unlink(buffer);
    return buffer;
}

/* Whether a new file there is one that the job lacks: a cache, or data on a new node's disk. */
static bool is_new(const char *path) {
    return !exists(path) && (!(flags_of(path) & REMOVED) || inherited_flags(path) & (OWN | NEW_DISK));
}

static bool has_parent(const char *path) {
    char parent[PATH_MAX];
    *strrchr(strcpy(parent, path), '/') = 0;
    return !*parent || exists(parent);
}

/* The path to give to the kernel for reading, or NULL with errno set. */
const char *look_up(int folder, const char *path, int *flags, char *buffer) {
    char full[PATH_MAX];
    if (!in_mode(UP) || !resolve(folder, path, !(*flags & AT_SYMLINK_NOFOLLOW), full)) return path;
    if (is_hidden(full, true)) return fail(ENOENT), NULL;
    if (flags_of(full) & ALIAS) *flags &= ~AT_SYMLINK_NOFOLLOW;
    return flags_of(full) & PRIVATE ? private_path(full, buffer) : strcpy(buffer, full);
}

/* SQLite stops writing once the inode at its path is not the one that it opened. */
void disguise(int fd, const char *private, uint64_t *device, uint64_t *inode) {
    char buffer[PATH_MAX];
    struct stat status;
    const char *path = private ? public_path(private) : path_of(fd, buffer) ? public_path(buffer) : NULL;
    if (path && !raw_lstat(path, &status)) *device = status.st_dev, *inode = status.st_ino;
}

bool is_database(const char *path) {
    char header[16] = "";
    int fd = raw_open(path, O_RDONLY, 0);
    syscall(SYS_read, fd, header, sizeof header - 1);
    raw_close(fd);
    return !strcmp(header, "SQLite format 3");
}

static int copy_up(const char *path) {
    char private[PATH_MAX], source[PATH_MAX];
    if (!(flags_of(path) & ALIAS && read_link(private_path(path, private), source))) strcpy(source, path);
    return copy_file(source, clear_private(path, private)) ? -1 : reveal(path, PRIVATE);
}

int view_open(const char *path, int flags, mode_t mode, bool may_be_lazy) {
    char private[PATH_MAX];
    struct stat status;
    bool is_there = !raw_lstat(path, &status), is_empty = flags & O_TRUNC;
    size_t length = strlen(path);
    /* A lock is of use only if all take the same one. */
    bool is_lock =
        is_there && !status.st_size && flags & O_RDWR && length > 5 && !strcmp(path + length - 5, ".lock");
    if (is_there && (is_own(path) || (is_lock && !(flags & O_EXCL)) ||
                     !(S_ISREG(status.st_mode) || flags_of(path) & (GONE | PRIVATE))))
        return REAL(openat)(AT_FDCWD, path, flags, mode);
    if (flags & O_CREAT ? is_free(path) : is_hidden(path, true) || !(is_there || flags_of(path) & PRIVATE)) {
        if (!(flags & O_CREAT) || !has_parent(path)) return fail(ENOENT);
        if (is_new(path)) {
            int fd = REAL(openat)(AT_FDCWD, path, flags | O_EXCL, mode);
            if (fd >= 0) reveal(path, 0), note_made(path);
            if (fd >= 0 || errno != EEXIST) return fd;
        }
        is_empty = true;
    } else if (flags & O_CREAT && flags & O_EXCL) {
        return fail(EEXIST);
    } else if ((flags_of(path) & (PRIVATE | ALIAS)) == PRIVATE) {
        if (!(flags & O_APPEND) || is_empty) set_flags(path, 0, APPENDED);
        return REAL(openat)(AT_FDCWD, private_path(path, private), flags, mode);
    }
    if (is_there && !(flags_of(path) & (GONE | PRIVATE)) && syscall(SYS_faccessat, AT_FDCWD, path, W_OK))
        return -1;
    bool is_large = is_there && status.st_size > LARGEST_COPY && !(flags_of(path) & ALIAS);
    if (!is_empty && is_large && may_be_lazy && flags & O_RDWR && !(flags & O_APPEND) && !is_database(path))
        return set_flags(path, LAZY, 0) ? -1 : REAL(openat)(AT_FDCWD, path, flags & ~(O_RDWR | O_CREAT));
    bool appends = !is_empty && flags & O_APPEND && !(flags_of(path) & ALIAS);
    bool is_copied = !is_empty && !(appends && is_large && flags & O_WRONLY);
    if (is_copied ? copy_up(path) : reveal(path, PRIVATE)) return -1;
    is_copied ? private_path(path, private) : clear_private(path, private);
    int fd = REAL(openat)(AT_FDCWD, private, (flags | O_CREAT) & ~O_EXCL, flags & O_CREAT ? mode : 0666);
    if (fd >= 0 && appends && !raw_fstat(fd, &status) && status.st_size <= INT32_MAX &&
        !set_flags(path, APPENDED, 0))
        tp_entry(path, false)->listings = status.st_size;
    return fd;
}

bool is_lazy(int fd) {
    char path[PATH_MAX];
    int error = errno;
    bool result = shared && (*shared->private_folder || is_keeping()) &&
                  !(syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE) && path_of(fd, path) &&
                  flags_of(path) & LAZY;
    errno = error;
    return result;
}

/* After a write has failed on a descriptor that has been opened only for reading. */
bool make_writable(int fd) {
    char path[PATH_MAX], private[PATH_MAX];
    if (!is_lazy(fd) || !path_of(fd, path)) return false;
    off_t offset = lseek(fd, 0, SEEK_CUR);
    if (in_mode(UP) && !(flags_of(path) & PRIVATE) && copy_up(path)) return false;
    if (!in_mode(UP) && keep_original(AT_FDCWD, path, 0, true)) return false;
    return !reopen(fd, in_mode(UP) ? private_path(path, private) : path, O_RDWR) &&
           lseek(fd, offset, SEEK_SET) >= 0;
}

int view_mkdir(const char *path, mode_t mode) {
    if (!is_free(path)) return fail(EEXIST);
    bool is_there = exists(path);
    if (!is_there && REAL(mkdirat)(AT_FDCWD, path, mode)) return -1;
    reveal(path, 0);
    if (!is_there) note_made(path);
    return 0;
}

static bool is_listed(const char *folder, const char *name, bool as_at_first) {
    char path[PATH_MAX];
    uint32_t flags = join(path, folder, "/", name) ? flags_of(path) : 0;
    return !(flags & GONE) && !(as_at_first && flags & UNLISTED && !is_own(path));
}

static bool is_only_private(const char *folder, const char *name) {
    char path[PATH_MAX];
    return join(path, folder, "/", name) && flags_of(path) & PRIVATE && !exists(path);
}

static int find_listed(const char *name, void *folder) { return is_listed(folder, name, true); }
static int find_private(const char *name, void *folder) { return is_only_private(folder, name); }

int view_remove(const char *path, int flags) {
    char private[PATH_MAX];
    struct stat status;
    if (is_own(path)) return REAL(unlinkat)(AT_FDCWD, path, flags) ? -1 : set_flags(path, 0, OWN);
    if (is_hidden(path, true)) return fail(ENOENT);
    if (raw_lstat(flags_of(path) & PRIVATE ? private_path(path, private) : path, &status)) return -1;
    if (S_ISDIR(status.st_mode) != !!(flags & AT_REMOVEDIR))
        return fail(flags & AT_REMOVEDIR ? ENOTDIR : EISDIR);
    if (S_ISDIR(status.st_mode) && (each_name(path, find_listed, (void *)path) ||
                                    each_name(private_path(path, private), find_private, (void *)path)))
        return fail(ENOTEMPTY);
    if (flags_of(path) & PRIVATE) raw_unlink(private_path(path, private));
    return mark_gone(path);
}

static int move_file(const char *from, const char *to) {
    char target[PATH_MAX];
    if (!REAL(renameat)(AT_FDCWD, from, AT_FDCWD, to)) return 0;
    if (errno != EXDEV) return -1;
    return (read_link(from, target) ? REAL(symlinkat)(target, AT_FDCWD, to) : copy_file(from, to))
               ? -1
               : raw_unlink(from);
}

static int rename_child(const char *name, void *context) {
    const char **folders = context;
    char from[PATH_MAX], to[PATH_MAX];
    if (!join(from, folders[0], "/", name) || !join(to, folders[1], "/", name)) return fail(ENAMETOOLONG);
    if (!is_listed(folders[0], name, true) || !(exists(from) || flags_of(from) & PRIVATE)) return 0;
    return view_rename(from, to, 0) && errno != ENOENT;
}

int view_rename(const char *from, const char *to, unsigned flags) {
    char source[PATH_MAX], target[PATH_MAX];
    struct stat status;
    uint32_t known = flags_of(from);
    if (flags & ~RENAME_NOREPLACE) return fail(EINVAL);
    if (is_hidden(from, true) || !has_parent(to)) return fail(ENOENT);
    if (raw_lstat(known & PRIVATE ? private_path(from, source) : strcpy(source, from), &status)) return -1;
    if (flags && !is_free(to)) return fail(EEXIST);
    if (!strcmp(from, to)) return 0;
    bool is_made_here = is_own(from) || (known & (PRIVATE | ALIAS)) == PRIVATE;
    if (is_made_here && (is_new(to) || is_own(to))) {
        if (move_file(source, to)) return -1;
        reveal(to, 0);
        note_made(to);
    } else if (S_ISDIR(status.st_mode)) {
        const char *folders[] = {from, to};
        if (view_mkdir(to, status.st_mode & 07777) && errno != EEXIST) return -1;
        if (!is_made_here) note('D', to, ""); /* It holds only links, which go at the takeover. */
        if (each_name(from, rename_child, folders) ||
            each_name(private_path(from, source), rename_child, folders))
            return -1;
        return view_remove(from, AT_REMOVEDIR);
    } else {
        bool is_moved = is_made_here || known & ALIAS;
        clear_private(to, target);
        if (is_moved ? move_file(source, target) : REAL(symlinkat)(from, AT_FDCWD, target)) return -1;
        if (reveal(to, is_made_here ? PRIVATE : PRIVATE | ALIAS)) return -1;
    }
    return is_own(from) ? set_flags(from, 0, OWN) : mark_gone(from);
}

/* A hard link would let the replacement change the job's file under a name of its own, so it is a copy. */
int view_link(const char *target, const char *path, bool is_symbolic) {
    char private[PATH_MAX], source[PATH_MAX];
    if (!is_free(path)) return fail(EEXIST);
    if (!has_parent(path)) return fail(ENOENT);
    bool is_real = is_new(path);
    const char *place = is_real ? path : clear_private(path, private);
    int result;
    if (is_symbolic)
        result = REAL(symlinkat)(target, AT_FDCWD, place);
    else if (is_real && is_own(target))
        result = REAL(linkat)(AT_FDCWD, target, AT_FDCWD, place, 0);
    else
        result = copy_file(flags_of(target) & PRIVATE ? private_path(target, source) : target, place);
    if (result || reveal(path, is_real ? 0 : PRIVATE)) return -1;
    if (is_real) note_made(path);
    return 0;
}

/* Whose mode, owner or times to change. NULL if nobody's. */
const char *view_for_attributes(int folder, const char *path, int flags, char *buffer) {
    char full[PATH_MAX];
    if (!in_mode(UP) || !resolve(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), full) || is_own(full))
        return path;
    if ((flags_of(full) & (PRIVATE | ALIAS)) == PRIVATE) return private_path(full, buffer);
    return exists(full) || flags_of(full) & ALIAS ? NULL : path;
}

/* ---- Listings ---- */

static struct listing {
    DIR *stream, *private;
    bool as_at_first;
    char *folder;
} listings[MOST_LISTINGS];

static struct listing *listing_of(DIR *stream) {
    for (struct listing *each = listings; each < listings + MOST_LISTINGS; each++)
        if (each->stream == stream) return each;
    return NULL;
}

void begin_listing(DIR *stream) {
    char folder[PATH_MAX], names[PATH_MAX] = "";
    if (!stream || !in_mode(UP | RECORDING) || !path_of(dirfd(stream), folder) || !is_guarded(folder)) return;
    if (in_mode(RECORDING) && !is_installed(folder) && !each_name(folder, add_name, names))
        note('L', folder, names);
    for (struct listing *each = listings; in_mode(UP) && each < listings + MOST_LISTINGS; each++)
        if (__sync_bool_compare_and_swap(&each->stream, NULL, stream)) {
            struct entry *entry = tp_entry(folder, false);
            each->as_at_first = in_mode(HIDING) && entry && entry->listings > 0 && ADD(entry->listings, -1);
            each->folder = strdup(folder);
            return;
        }
}

struct dirent *view_readdir(DIR *stream) {
    struct listing *listing = in_mode(UP) ? listing_of(stream) : NULL;
    struct dirent *found;
    char private[PATH_MAX];
    while ((found = REAL(readdir)(stream)))
        if (!listing || is_listed(listing->folder, found->d_name, listing->as_at_first)) return found;
    int error = errno;
    if (listing && !listing->private)
        listing->private = REAL(opendir)(private_path(listing->folder, private));
    while (listing && listing->private && (found = REAL(readdir)(listing->private)))
        if (is_only_private(listing->folder, found->d_name)) {
            found->d_type = DT_UNKNOWN;
            break;
        }
    errno = error;
    return found;
}

void end_listing(DIR *stream) {
    struct listing *listing = shared && *shared->private_folder ? listing_of(stream) : NULL;
    if (!listing) return;
    if (listing->private) REAL(closedir)(listing->private);
    free(listing->folder);
    listing->private = NULL;
    __atomic_store_n(&listing->stream, NULL, __ATOMIC_SEQ_CST);
}

/* ---- The takeover ---- */

static int leave_private_file(const char *number, void *unused) {
    char link[PATH_MAX], *deleted;
    int fd = atoi(number), flags = syscall(SYS_fcntl, fd, F_GETFL);
    const char *path = flags >= 0 && path_of(fd, link) ? public_path(link) : NULL;
    if (!path) return 0;
    if ((deleted = strstr(link, " (deleted)"))) *deleted = 0;
    if (deleted && !exists(path)) return 0; /* A temporary file. */
    off_t offset = lseek(fd, 0, SEEK_CUR);
    bool is_at_end = flags & O_ACCMODE && offset >= lseek(fd, 0, SEEK_END);
    bool is_switched =
        !reopen(fd, path, (flags & (O_ACCMODE | O_APPEND)) | (flags & O_ACCMODE ? O_CREAT : 0));
    lseek(fd, is_switched && is_at_end ? 0 : offset, is_switched && is_at_end ? SEEK_END : SEEK_SET);
    return 0;
}

/* From now on this process's descriptors lead to the job's files. One that was at its end is at theirs. */
EXPORT void tp_leave_view(void) {
    if (*shared->private_folder && !in_mode(UP)) each_name("/proc/self/fd", leave_private_file, NULL);
}

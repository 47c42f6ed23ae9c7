/* Under `torchpass verify`: keeps each file as it was before the run's first change to it.
 *
 * All ranks share one folder, which the launcher's verify/originals.py reads:
 *
 *   KEY.name    what a path was         INODE.link  a second name for a file that is deleted or renamed
 *   KEY.copy    its content             INODE.copy  that file's content, if it is written to as well
 *   N.other     a version of a file that another process may have written, with its path in the link N.path
 *   N.stamp     see stamps.c
 *   claims      leads to the folder in which all of the user's verifies claim paths, each with a link
 *   owner       what this verify's claims lead to. It is there for as long as they hold
 *   taken       leads to the claim that has stopped a change, and `wanted` to that change's path
 *
 * Each entry appears whole and before the change, and the first one stays. So no lock is needed.
 */
#include "guard.h"

#include <sys/statfs.h>

enum { LARGEST_EAGER_COPY = 16 << 20 };

bool entry_path(char *out, uint64_t number, const char *kind) {
    return snprintf(out, PATH_MAX, "%s/%016lx.%s", shared->originals, number, kind) < PATH_MAX;
}

static bool draft_path(char *out) {
    return entry_path(out, read_clock(CLOCK_REALTIME) ^ (uint64_t)syscall(SYS_gettid) << 40, "draft");
}

static int publish(const char *draft, const char *entry, bool is_whole) {
    int error = errno;
    if (is_whole && syscall(SYS_linkat, AT_FDCWD, draft, AT_FDCWD, entry, 0)) error = errno;
    raw_unlink(draft);
    return exists(entry) ? 0 : fail(error);
}

static int keep_copy(const char *path, uint64_t number, const char *kind) {
    char draft[PATH_MAX], entry[PATH_MAX];
    if (!entry_path(entry, number, kind) || !draft_path(draft)) return fail(ENAMETOOLONG);
    return exists(entry) ? 0 : publish(draft, entry, !copy_file(path, draft));
}

static bool has_link(const struct stat *status) {
    char entry[PATH_MAX];
    struct stat kept;
    return entry_path(entry, status->st_ino, "link") && !raw_stat(AT_FDCWD, entry, &kept, 0) &&
           kept.st_dev == status->st_dev && kept.st_ino == status->st_ino;
}

/* Stands for the node's own disk that the file is on, or is 0. disks.py has the same kinds. */
static uint64_t disk_of(int fd, bool counts_ours) {
    static const uint32_t kinds[] = {0xef53,     0x58465342, 0x9123683e, 0x2fc12fc1,
                                     0xf2f52010, 0x01021994, 0x858458f6, 0x794c7630};
    struct stat status, own;
    struct statfs system;
    if (raw_fstat(fd, &status) || raw_lstat(shared->originals, &own)) return 0;
    if ((own.st_dev == status.st_dev && !counts_ours) || syscall(SYS_fstatfs, fd, &system)) return 0;
    for (size_t each = 0; each < sizeof kinds / sizeof *kinds; each++)
        if ((uint32_t)system.f_type == kinds[each]) return shared->machine + status.st_dev;
    return 0;
}

/* The disk that has the originals counts as shared. */
uint64_t local_disk_of(int fd) { return disk_of(fd, false); }

static uint64_t disk_at(const char *path, bool counts_ours) {
    char folder[PATH_MAX];
    int fd;
    strcpy(folder, path);
    do {
        char *slash = strrchr(folder, '/');
        slash[slash == folder] = 0;
    } while ((fd = raw_open(folder, O_PATH | O_NOFOLLOW, 0)) < 0 && folder[1]);
    uint64_t disk = disk_of(fd, counts_ours);
    raw_close(fd);
    return disk;
}

static uint64_t local_disk(const char *path) { return disk_at(path, false); }

static uint64_t key_of(const char *path, uint64_t disk) { return hash_of(path) ^ disk; }

static bool is_kept(const char *path) {
    char entry[PATH_MAX];
    return entry_path(entry, key_of(path, local_disk(path)), "name") && exists(entry);
}

static bool make_link(const char *target, const char *path) {
    return !syscall(SYS_symlinkat, target, AT_FDCWD, path);
}

/* A link cannot leave its disk, so it goes into the highest folder there, and `entry` leads to it. Without
 * one, a file that is written to and then deleted would stay changed under its other names. */
static void link_on_its_disk(const char *path, const struct stat *status, const char *entry) {
    char other[PATH_MAX];
    for (const char *slash = path; slash && !exists(entry); slash = strchr(slash + 1, '/')) {
        if (snprintf(other, PATH_MAX, "%.*s/.torchpass-original-%016lx", (int)(slash - path), path,
                     hash_of(entry) ^ status->st_ctim.tv_nsec) >= PATH_MAX)
            return;
        if (syscall(SYS_linkat, AT_FDCWD, path, AT_FDCWD, other, 0) && errno != EEXIST) continue;
        char winner[PATH_MAX];
        if (!make_link(other, entry) && !(read_link(entry, winner) && !strcmp(winner, other)))
            raw_unlink(other);
        return;
    }
}

/* A mode of 0 says that nothing was there. */
static int keep_name(const char *path, const struct stat *status, bool writes) {
    char entry[PATH_MAX], draft[PATH_MAX], other[PATH_MAX] = "", numbers[160];
    uint64_t disk = local_disk(path), key = key_of(path, disk);
    if (!entry_path(entry, key, "name") || !draft_path(draft)) return fail(ENAMETOOLONG);
    if (exists(entry)) return 0;
    bool is_linked = false;
    if (S_ISREG(status->st_mode)) {
        /* The journal treats a file with two names differently, so one that stays gets no second. */
        if ((!writes || status->st_nlink > 1) && entry_path(other, status->st_ino, "link") &&
            syscall(SYS_linkat, AT_FDCWD, path, AT_FDCWD, other, 0) && errno == EXDEV && status->st_nlink > 1)
            link_on_its_disk(path, status, other);
        if (!(is_linked = has_link(status)) && keep_copy(path, key, "copy"))
            return exists(entry) ? 0 : -1;
    }
    if (!S_ISLNK(status->st_mode) || !read_link(path, other)) *other = 0;
    snprintf(numbers, sizeof numbers, "1 %ld %lu %lu %u %u %lld %d %d", read_clock(CLOCK_REALTIME),
             status->st_dev, status->st_ino, status->st_mode, status->st_gid,
             status->st_mtim.tv_sec * SECOND + status->st_mtim.tv_nsec, is_linked, is_guarded(path));
    const char *fields[] = {numbers, disk ? shared->node : "", path, other};
    int fd = raw_open(draft, O_WRONLY | O_CREAT | O_EXCL, 0600);
    bool is_whole = fd >= 0;
    for (int each = 0; is_whole && each < 4; each++) {
        long size = strlen(fields[each]) + 1;
        is_whole = syscall(SYS_write, fd, fields[each], size) == size;
    }
    if (fd >= 0 && raw_close(fd)) is_whole = false;
    return publish(draft, entry, is_whole);
}

/* Of two verifies that change one file, each would take the other's version for the original. */
static int claim(const char *path) {
    char entry[PATH_MAX], owner[PATH_MAX], other[PATH_MAX];
    uint64_t key = key_of(path, disk_at(path, true));
    if (!join(entry, shared->originals, "/", "owner") || !read_link(entry, owner) ||
        snprintf(entry, PATH_MAX, "%s/claims/%016lx", shared->originals, key) >= PATH_MAX)
        return 0;
    while (!make_link(owner, entry)) {
        if (errno != EEXIST || !read_link(entry, other) || !strcmp(other, owner)) return 0;
        if (exists(other)) {
            if (join(entry, shared->originals, "/", "wanted") && make_link(path, entry) &&
                join(entry, shared->originals, "/", "taken"))
                make_link(other, entry);
            return fail(EBUSY);
        }
        if (raw_unlink(entry)) return 0;
    }
    return 0;
}

/* The run is about to overwrite or delete what may be another process's work, and no original has that. */
static int keep_others_version(const char *path, bool is_first_change) {
    char entry[PATH_MAX];
    struct stat status;
    int fd = raw_open(path, O_PATH, 0), result = 0;
    if (fd < 0) return 0;
    if (!raw_fstat(fd, &status) && status.st_size) {
        enum stamp_state state = check_stamp(fd, &status);
        if (state == STAMP_DIFFERS || (state == NO_STAMP && !is_first_change)) {
            uint64_t key = hash_of(path) ^ (status.st_mtim.tv_sec * SECOND + status.st_mtim.tv_nsec);
            key += status.st_size;
            if (entry_path(entry, key, "path")) make_link(path, entry);
            result = exists(entry) ? keep_copy(path, key, "other") : -1;
        }
        if (state != STAMP_MATCHES && !result) write_stamp(fd, &status);
    }
    raw_close(fd);
    return result;
}

static bool is_wanted(const char *path) { return is_users(path) && !(inherited_flags(path) & UNKEPT); }

static int keep(const char *path, bool writes) {
    struct stat status = {0};
    if (below(path, shared->originals)) return fail(EPERM);
    if (!is_wanted(path)) return 0;
    if (raw_lstat(path, &status) && errno != ENOENT && errno != ENOTDIR) return -1;
    if (writes && status.st_mode && !S_ISREG(status.st_mode)) return 0;
    bool is_first_change = !is_kept(path);
    if (is_first_change && !S_ISDIR(status.st_mode) && claim(path)) return -1;
    /* A replacement changes only its private copy, and the rank's old process may be writing. */
    bool is_private = in_mode(UP) && is_guarded(path) && !is_first_change;
    if (S_ISREG(status.st_mode) && !is_private && keep_others_version(path, is_first_change)) return -1;
    if (keep_name(path, &status, writes)) return -1;
    return writes && status.st_mode && has_link(&status) ? keep_copy(path, status.st_ino, "copy") : 0;
}

/* Before a change, which must not be made if this fails. `flags` are those of fstatat. */
int keep_original(int folder, const char *path, int flags, bool writes) {
    char full[PATH_MAX];
    int error = errno;
    if (!is_keeping() || !resolve_any(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), full)) return 0;
    return keep(full, writes) ? -1 : (errno = error, 0);
}

/* For a name that is known only once it has been made. */
void keep_absence(const char *path) {
    char full[PATH_MAX];
    if (is_keeping() && resolve_any(AT_FDCWD, path, false, full) && !(inherited_flags(full) & UNKEPT))
        keep_name(full, &(struct stat){0}, false);
}

static int keep_tree(const char *from, const char *to);

static int keep_child(const char *name, void *context) {
    const char **folders = context;
    char from[PATH_MAX], to[PATH_MAX];
    if (!join(from, folders[0], "/", name) || !join(to, folders[1], "/", name)) return fail(ENAMETOOLONG);
    return keep_tree(from, to);
}

static int keep_tree(const char *from, const char *to) {
    struct stat status;
    if (below(shared->originals, from)) return fail(EPERM);
    if (keep(from, false) || keep(to, false)) return -1;
    bool is_folder = !raw_lstat(from, &status) && S_ISDIR(status.st_mode);
    return is_folder ? each_name(from, keep_child, (const char *[]){from, to}) : 0;
}

int keep_for_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    char source[PATH_MAX], target[PATH_MAX];
    if (!is_keeping() || !resolve_any(from_folder, from, false, source) ||
        !resolve_any(to_folder, to, false, target))
        return 0;
    return keep_tree(source, target) || (flags & RENAME_EXCHANGE && keep_tree(target, source)) ? -1 : 0;
}

/* A data set is often opened for writing and only read, as by numpy.memmap. So a large file is opened for
 * reading, until `make_writable` finds that it is written to. */
bool defers_keeping(int folder, const char *path, int flags) {
    char full[PATH_MAX];
    struct stat status;
    if (!is_keeping() || (flags & (O_ACCMODE | O_TRUNC | O_APPEND | O_EXCL)) != O_RDWR) return false;
    if (!resolve_any(folder, path, true, full) || !is_wanted(full) || raw_lstat(full, &status)) return false;
    return S_ISREG(status.st_mode) && status.st_size > LARGEST_EAGER_COPY && !is_kept(full) &&
           !syscall(SYS_faccessat, AT_FDCWD, full, W_OK) && !is_database(full) && !set_flags(full, LAZY, 0);
}

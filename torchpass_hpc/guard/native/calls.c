/* The C library's functions that read names, change files or start programs. */
#include "guard.h"

#include <pthread.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio_ext.h>
#include <sys/sendfile.h>
#include <sys/sysmacros.h>
#include <sys/time.h>
#include <sys/xattr.h>
#include <utime.h>

#undef fwrite_unlocked
#define VARIABLE "TORCHPASS_GUARD"

static bool is_watching(void) { return in_mode(UP | RECORDING) || is_journalling(); }
static int64_t birth(void) { return shared && shared->snapshot < born ? shared->snapshot : born; }

static pid_t process;
static bool is_started_by_worker;
bool is_loaded;
static void after_fork(void) { born = birth(), process = getpid(), unlock_mappings(), forget_tasks(); }
/* A child of vfork shares its parent's memory, but not its descriptors. */
bool is_vforked(void) { return getpid() != process; }

__attribute__((constructor)) static void load(void) {
    extern void *tp_attach(const char *);
    int error = errno;
    is_loaded = REAL(mmap), process = getpid();
    munmap(NULL, 0); /* Looks the real one up, before an allocator needs it. */
    pthread_atfork(NULL, NULL, after_fork);
    if (getenv(VARIABLE) && tp_attach(getenv(VARIABLE))) {
        born = shared->snapshot;
        catch_up();
        follow_stream(STDOUT_FILENO);
        follow_stream(STDERR_FILENO);
        is_started_by_worker = true;
    }
    errno = error;
}

__attribute__((destructor)) static void unload(void) {
    if (is_followed(STDOUT_FILENO)) fflush(stdout);
    note_unseen_writes(STDOUT_FILENO);
    note_unseen_writes(STDERR_FILENO);
}

/* ---- Opening ---- */

/* A library may remember a folder that it has made, while a rollback has taken that away. */
static bool remakes_parents(const char *path) {
    if (errno != ENOENT || !is_journalling() || !(inherited_flags(path) & UNDONE)) return false;
    make_parents(path, 0777);
    return true;
}

static int open_to_write(const char *path, int flags, mode_t mode, bool may_be_lazy) {
    ADD(shared->opens, 1);
    if (in_mode(UP)) return view_open(path, flags, mode, may_be_lazy);
    if (is_journalling()) {
        int fd = journal_open(path, flags, mode);
        return fd < 0 && (makes_room(-1, path) || (flags & O_CREAT && remakes_parents(path)))
                   ? journal_open(path, flags, mode)
                   : fd;
    }
    bool is_made = in_mode(RECORDING) && flags & O_CREAT && !exists(path);
    int fd = REAL(openat)(AT_FDCWD, path, flags, mode);
    if (fd >= 0 && is_made) note_made(path);
    if (!(flags & O_CREAT)) note_lookup(AT_FDCWD, path, false, fd >= 0);
    forget_descriptor(fd);
    return fd;
}

static int open_any(int folder, const char *path, int flags, mode_t mode, bool may_be_lazy) {
    char full[PATH_MAX];
    if (!shared) return REAL(openat)(folder, path, flags, mode);
    if (is_started_by_worker) follow_python(path);
    bool follows = !(flags & O_NOFOLLOW) && !(flags & O_CREAT && flags & O_EXCL);
    bool writes = flags & (O_ACCMODE | O_CREAT | O_TRUNC) && !(flags & (O_PATH | O_DIRECTORY));
    int fd, how = follows ? 0 : AT_SYMLINK_NOFOLLOW;
    if (writes && may_be_lazy && defers_keeping(folder, path, flags))
        flags &= ~(O_RDWR | O_CREAT), writes = false;
    if (writes && keep_original(folder, path, how, true)) return -1;
    note_use(path, writes);
    if (!(flags & O_TRUNC)) note_if_unexplained(folder, path);
    if (writes && resolve(folder, path, follows, full)) {
        fd = open_to_write(full, flags, mode, may_be_lazy);
        if (is_journalling()) return set_used(fd, OPENED);
    } else {
        const char *seen = look_up(folder, path, &how, full);
        fd = seen ? REAL(openat)(folder, seen, how ? flags : flags & ~O_NOFOLLOW, mode) : -1;
        note_lookup(folder, path, follows, fd >= 0);
        if (fd >= 0 && in_mode(NOTING_READS) && path_of(fd, full) && is_guarded(full)) note('O', full, "");
    }
    forget_descriptor(fd);
    return set_used(fd, OPENED);
}

#define MODE(flags)                                                                                          \
    ({                                                                                                       \
        va_list rest;                                                                                        \
        va_start(rest, flags);                                                                               \
        mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;        \
        va_end(rest);                                                                                        \
        mode;                                                                                                \
    })

EXPORT int open(const char *path, int flags, ...) {
    return open_any(AT_FDCWD, path, flags, MODE(flags), true);
}
EXPORT int openat(int folder, const char *path, int flags, ...) {
    return open_any(folder, path, flags, MODE(flags), true);
}
EXPORT int creat(const char *path, mode_t mode) {
    return open_any(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode, true);
}
EXPORT int __open_2(const char *path, int flags) { return open_any(AT_FDCWD, path, flags, 0, true); }
EXPORT int __openat_2(int folder, const char *path, int flags) {
    return open_any(folder, path, flags, 0, true);
}
ALSO(open, open64);
ALSO(openat, openat64);
ALSO(creat, creat64);
ALSO(__open_2, __open64_2);
ALSO(__openat_2, __openat64_2);

static int flags_for(const char *mode) {
    int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0;
    flags |= strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
    return flags | (strchr(mode, 'x') ? O_EXCL : 0) | (strchr(mode, 'e') ? O_CLOEXEC : 0);
}

EXPORT FILE *fopen(const char *path, const char *mode) {
    if (!shared || !*mode || !strchr("rwa", *mode)) return REAL(fopen)(path, mode);
    int fd = open_any(AT_FDCWD, path, flags_for(mode), 0666, false);
    if (fd >= 0 && *mode == 'a' && !strchr(mode, '+')) lseek(fd, 0, SEEK_END);
    if (fd >= 0 && flags_for(mode) & O_ACCMODE) follow_stream(fd);
    FILE *stream = fd < 0 ? NULL : fdopen(fd, mode);
    if (fd >= 0 && !stream) raw_close(fd);
    return stream;
}

EXPORT FILE *freopen(const char *path, const char *mode, FILE *stream) {
    char link[40];
    if (!(is_watching() || is_keeping()) || !path) return REAL(freopen)(path, mode, stream);
    int fd = open_any(AT_FDCWD, path, flags_for(mode), 0666, false);
    if (fd < 0) return NULL;
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    stream = REAL(freopen)(link, *mode != 'w' ? mode : strchr(mode, '+') ? "w+" : "w", stream);
    raw_close(fd);
    forget_descriptor(fd);
    if (stream) forget_descriptor(fileno(stream)), follow_stream(fileno(stream));
    return stream;
}
ALSO(fopen, fopen64);
ALSO(freopen, freopen64);

static void after_making(enum change change, const char *path) {
    char full[PATH_MAX];
    keep_absence(path);
    if (!is_watching() || !resolve(AT_FDCWD, path, false, full)) return;
    note_made(full);
    journal_name(change, full, "");
}

EXPORT int mkostemps(char *pattern, int suffix, int flags) {
    int fd = REAL(mkostemps)(pattern, suffix, flags);
    forget_descriptor(fd);
    if (fd >= 0) after_making(CREATE, pattern);
    return fd;
}
EXPORT int mkstemp(char *pattern) { return mkostemps(pattern, 0, 0); }
EXPORT int mkostemp(char *pattern, int flags) { return mkostemps(pattern, 0, flags); }
EXPORT int mkstemps(char *pattern, int suffix) { return mkostemps(pattern, suffix, 0); }
ALSO(mkostemps, mkostemps64);
ALSO(mkstemp, mkstemp64);
ALSO(mkostemp, mkostemp64);
ALSO(mkstemps, mkstemps64);

EXPORT char *mkdtemp(char *pattern) {
    char *made = REAL(mkdtemp)(pattern);
    if (made) after_making(MKDIR, made);
    return made;
}

/* ---- Descriptors ---- */

static void before_closing(int fd) {
    if (!shared || is_vforked()) return;
    note_unseen_writes(fd);
    forget_descriptor(fd);
}

static int after_copying(int fd) {
    if (!shared || fd < 0 || is_vforked()) return fd;
    forget_descriptor(fd);
    if (fd <= STDERR_FILENO) follow_stream(fd);
    return fd;
}

EXPORT int close(int fd) {
    note_unseen_writes(fd);
    if (shared && !is_vforked()) forget_descriptor(fd);
    return REAL(close)(fd);
}
EXPORT int dup(int fd) { return after_copying(REAL(dup)(fd)); }
EXPORT int dup2(int from, int to) { return before_closing(to), after_copying(REAL(dup2)(from, to)); }
EXPORT int dup3(int from, int to, int flags) {
    return before_closing(to), after_copying(REAL(dup3)(from, to, flags));
}

/* `call` writes as many bytes as it returns, at `offset`, or where the descriptor is if that is negative. */
#define STAMPED(fd, offset, call)                                                                            \
    ({                                                                                                       \
        int64_t own = is_keeping() ? size_if_own(fd) : -1;                                                   \
        ssize_t result = (call);                                                                             \
        if (own >= 0 && result > 0) stamp_write(fd, own, offset, result);                                    \
        result;                                                                                              \
    })

static void stamp_write(int fd, int64_t size, int64_t offset, int64_t length) {
    if (offset < 0 && !(syscall(SYS_fcntl, fd, F_GETFL) & O_APPEND)) offset = lseek(fd, 0, SEEK_CUR) - length;
    renew_stamp(fd, (offset > size ? offset : size) + length);
}

EXPORT ssize_t write(int fd, const void *data, size_t length) {
    return catch_up(), STAMPED(fd, -1, buffered_write(fd, data, length));
}
EXPORT ssize_t pwrite(int fd, const void *data, size_t length, off_t offset) {
    if (offset < 0) return fail(EINVAL);
    return catch_up(), STAMPED(fd, offset, journal_write(fd, data, length, offset));
}
ALSO(pwrite, pwrite64);

static ssize_t write_parts(int fd, const struct iovec *parts, int count) {
    if (!is_followed(fd)) return REAL(writev)(fd, parts, count);
    ssize_t total = 0;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        ssize_t written = journal_write(fd, part->iov_base, part->iov_len, -1);
        if (written < 0) return total ? total : -1;
        total += written;
        if ((size_t)written < part->iov_len) break;
    }
    return total;
}

EXPORT ssize_t writev(int fd, const struct iovec *parts, int count) {
    return catch_up(), STAMPED(fd, -1, write_parts(fd, parts, count));
}

#define WITH_ROOM(fd, path, call)                                                                            \
    ({                                                                                                       \
        ssize_t done;                                                                                        \
        do done = (call);                                                                                    \
        while (done < 0 && makes_room(fd, path));                                                            \
        done;                                                                                                \
    })

EXPORT ssize_t sendfile(int fd, int from, off_t *offset, size_t length) {
    return STAMPED(fd, -1, WITH_ROOM(fd, NULL, REAL(sendfile)(fd, from, offset, length)));
}
ALSO(sendfile, sendfile64);

EXPORT ssize_t copy_file_range(int from, off64_t *source, int fd, off64_t *target, size_t length,
                               unsigned flags) {
    return STAMPED(
        fd, target ? *target - result : -1,
        WITH_ROOM(fd, NULL, syscall(SYS_copy_file_range, from, source, fd, target, length, flags)));
}

static bool is_stamped(FILE *stream) { return is_keeping() && stream && __fwriting(stream); }

static int descriptor_of(FILE *stream) { return shared && stream ? stream->_fileno : -1; }

EXPORT int fflush(FILE *stream) {
    catch_up();
    follow_stream(descriptor_of(stream));
    int result = is_stamped(stream) ? flush_and_stamp(stream, REAL(fflush)) : REAL(fflush)(stream);
    note_unseen_writes(descriptor_of(stream));
    return result;
}

EXPORT int fclose(FILE *stream) {
    if (is_followed(descriptor_of(stream)) || is_stamped(stream)) fflush(stream);
    forget_descriptor(descriptor_of(stream));
    return REAL(fclose)(stream);
}

/* tee writes through this. */
EXPORT size_t fwrite_unlocked(const void *data, size_t size, size_t count, FILE *stream) {
    int fd = descriptor_of(stream);
    catch_up();
    if (size && is_followed(fd) && stream->_IO_buf_end - stream->_IO_buf_base == 1) { /* It has no buffer. */
        size_t done = 0;
        for (ssize_t more; done < size * count && (more = journal_write(fd, (const char *)data + done,
                                                                        size * count - done, -1)) > 0;)
            done += more;
        return done / size;
    }
    return REAL(fwrite_unlocked)(data, size, count, stream);
}

EXPORT int ftruncate(int fd, off_t length) {
    catch_up();
    journal_resize(fd, length);
    bool is_own = is_keeping() && size_if_own(fd) >= 0;
    int result = REAL(ftruncate)(fd, length);
    if (is_own) renew_stamp(fd, length);
    return result && make_writable(fd) ? ftruncate(fd, length) : result;
}

EXPORT int truncate(const char *path, off_t length) {
    if (!(is_watching() || is_keeping())) return REAL(truncate)(path, length);
    int fd = open_any(AT_FDCWD, path, O_WRONLY | O_CLOEXEC, 0, false);
    int result = fd < 0 ? -1 : ftruncate(fd, length), error = errno;
    if (fd >= 0) close(fd);
    errno = error;
    return result;
}
ALSO(ftruncate, ftruncate64);
ALSO(truncate, truncate64);

EXPORT void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset) {
    /* An allocator may come here while the dynamic linker is in no state to be asked. */
    if (!is_loaded) return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
    char path[PATH_MAX];
    if (fd >= 0 && flags & MAP_SHARED && protection & PROT_WRITE && is_lazy(fd)) {
        if (in_mode(UP) && path_of(fd, path))
            note('P', path, ""), flags = (flags & ~MAP_SHARED) | MAP_PRIVATE | MAP_NORESERVE;
        else if (is_keeping())
            flags = (flags & ~MAP_SHARED) | MAP_PRIVATE | MAP_NORESERVE;
        else
            make_writable(fd);
    }
    if (flags & MAP_FIXED) forget_mappings(address, length);
    char *start = REAL(mmap)(address, length, protection, flags, fd, offset);
    if (shared && start != MAP_FAILED && fd >= 0 && flags & MAP_SHARED &&
        protection == (PROT_READ | PROT_WRITE))
        follow_mapping(start, length, fd, offset, __builtin_return_address(0));
    return start;
}
ALSO(mmap, mmap64);

/* ---- Looking ---- */

/* `call` uses `seen` and `how`. */
#define LOOK(folder, path, flags, call)                                                                      \
    ({                                                                                                       \
        char buffer[PATH_MAX];                                                                               \
        int how = flags;                                                                                     \
        const char *seen = look_up(folder, path, &how, buffer);                                              \
        long result = seen || !path ? (call) : -1;                                                           \
        note_if_unexplained(folder, path);                                                                   \
        note_lookup(folder, path, !(how & AT_SYMLINK_NOFOLLOW), result >= 0);                                \
        result;                                                                                              \
    })

static int stat_seen(int folder, const char *seen, struct stat *status, int how) {
    int result = raw_stat(folder, seen, status, how);
    if (!result && in_mode(UP) && S_ISREG(status->st_mode))
        disguise(folder, seen && *seen ? seen : NULL, &status->st_dev, &status->st_ino);
    return result;
}

EXPORT int fstatat(int folder, const char *path, struct stat *status, int flags) {
    return LOOK(folder, path, flags, stat_seen(folder, seen, status, how));
}
EXPORT int stat(const char *path, struct stat *status) { return fstatat(AT_FDCWD, path, status, 0); }
EXPORT int lstat(const char *path, struct stat *status) {
    return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
EXPORT int fstat(int fd, struct stat *status) {
    return fd < 0 ? fail(EBADF) : stat_seen(fd, "", status, AT_EMPTY_PATH);
}
ALSO(fstatat, fstatat64);
ALSO(stat, stat64);
ALSO(lstat, lstat64);
ALSO(fstat, fstat64);

/* What programs that were built against glibc before 2.33 call, as Python's wheels are. */
EXPORT int __fxstatat(int version, int folder, const char *path, struct stat *status, int flags) {
    return fstatat(folder, path, status, flags);
}
EXPORT int __xstat(int version, const char *path, struct stat *status) { return stat(path, status); }
EXPORT int __lxstat(int version, const char *path, struct stat *status) { return lstat(path, status); }
EXPORT int __fxstat(int version, int fd, struct stat *status) { return fstat(fd, status); }
ALSO(__fxstatat, __fxstatat64);
ALSO(__xstat, __xstat64);
ALSO(__lxstat, __lxstat64);
ALSO(__fxstat, __fxstat64);

EXPORT int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status) {
    return LOOK(folder, path, flags, REAL(statx)(folder, seen, how, mask, status));
}
EXPORT int faccessat(int folder, const char *path, int mode, int flags) {
    return LOOK(folder, path, flags, REAL(faccessat)(folder, seen, mode, how));
}
EXPORT int access(const char *path, int mode) { return LOOK(AT_FDCWD, path, 0, REAL(access)(seen, mode)); }
EXPORT int euidaccess(const char *path, int mode) {
    return LOOK(AT_FDCWD, path, 0, REAL(euidaccess)(seen, mode));
}
ALSO(euidaccess, eaccess);

EXPORT ssize_t readlinkat(int folder, const char *path, char *target, size_t size) {
    return LOOK(folder, path, AT_SYMLINK_NOFOLLOW,
                how ? syscall(SYS_readlinkat, folder, seen, target, size) : fail(EINVAL));
}
EXPORT ssize_t readlink(const char *path, char *target, size_t size) {
    return readlinkat(AT_FDCWD, path, target, size);
}
EXPORT ssize_t listxattr(const char *path, char *names, size_t size) {
    return LOOK(AT_FDCWD, path, 0, REAL(listxattr)(seen, names, size));
}

EXPORT DIR *opendir(const char *path) {
    DIR *stream = NULL;
    LOOK(AT_FDCWD, path, 0, (stream = REAL(opendir)(seen)) ? 0 : -1);
    begin_listing(stream);
    return stream;
}
EXPORT DIR *fdopendir(int fd) {
    DIR *stream = REAL(fdopendir)(fd);
    begin_listing(stream);
    return stream;
}
EXPORT struct dirent *readdir(DIR *stream) {
    struct dirent *found;
    while ((found = view_readdir(stream)) && shared &&
           !strncmp(found->d_name, TRASH_PREFIX, strlen(TRASH_PREFIX))) {
    }
    return found;
}
EXPORT int closedir(DIR *stream) { return end_listing(stream), REAL(closedir)(stream); }
ALSO(readdir, readdir64);

/* ---- Names ---- */

static int keep_name(int folder, const char *path) {
    return keep_original(folder, path, AT_SYMLINK_NOFOLLOW, false);
}

EXPORT int mkdirat(int folder, const char *path, mode_t mode) {
    char full[PATH_MAX];
    if (keep_name(folder, path)) return -1;
    if (!is_watching() || !resolve(folder, path, false, full)) return REAL(mkdirat)(folder, path, mode);
    if (in_mode(UP)) return view_mkdir(full, mode);
    if (!exists(full)) journal_name(MKDIR, full, "");
    if (WITH_ROOM(-1, full, REAL(mkdirat)(folder, path, mode)))
        return errno == EEXIST && (is_forgiven(full) || is_unnoted_folder(full)) ? 0 : -1;
    note_made(full);
    return 0;
}
EXPORT int mkdir(const char *path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }

EXPORT int unlinkat(int folder, const char *path, int flags) {
    char full[PATH_MAX];
    if (keep_name(folder, path)) return -1;
    if (!is_watching() || !resolve(folder, path, false, full)) return REAL(unlinkat)(folder, path, flags);
    if (in_mode(UP)) return view_remove(full, flags);
    journal_removal(full);
    int result = REAL(unlinkat)(folder, path, flags);
    if (result) note_lookup(folder, path, false, false);
    if (result) return errno == ENOENT && is_forgiven(full) ? 0 : -1;
    note_removed(full);
    return 0;
}
EXPORT int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
EXPORT int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
EXPORT int remove(const char *path) { return !unlink(path) ? 0 : errno == EISDIR ? rmdir(path) : -1; }

static int remove_tree(const char *name, void *folder) {
    char path[PATH_MAX];
    if (!join(path, folder, "/", name)) return 0;
    if (unlink(path)) each_name(path, remove_tree, path), rmdir(path);
    return 0;
}

static int plain_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    return flags ? syscall(SYS_renameat2, from_folder, from, to_folder, to, flags)
                 : REAL(renameat)(from_folder, from, to_folder, to);
}

EXPORT int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    char source[PATH_MAX] = "", target[PATH_MAX] = "";
    if (keep_for_rename(from_folder, from, to_folder, to, flags)) return -1;
    if (!is_watching()) return plain_rename(from_folder, from, to_folder, to, flags);
    bool guards_source = resolve(from_folder, from, false, source),
         guards_target = resolve(to_folder, to, false, target);
    if (!(guards_source || guards_target) || !*source || !*target)
        return plain_rename(from_folder, from, to_folder, to, flags);
    if (in_mode(UP)) {
        if (!guards_source) set_flags(source, OWN, 0);
        return guards_target ? view_rename(source, target, flags) : fail(EXDEV);
    }
    bool is_taken = exists(target);
    if (is_journalling() && exists(source) && strcmp(source, target) && !(flags && is_taken)) {
        if (is_taken && is_forgiven(target)) each_name(target, remove_tree, target);
        note_use(to, true);
        journal_removal(target);
        journal_name(RENAME, source, target);
    }
    if (plain_rename(from_folder, from, to_folder, to, flags))
        return errno == ENOENT && is_forgiven(source) ? 0 : -1;
    note_removed(source);
    move_recent(source, target), move_mappings(source, target);
    if (!is_taken) note_made(target);
    return 0;
}
EXPORT int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return renameat2(from_folder, from, to_folder, to, 0);
}
EXPORT int rename(const char *from, const char *to) { return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

static int after_linking(int result, const char *path) {
    if (result) return errno == EEXIST && is_forgiven(path) ? 0 : -1;
    note_made(path);
    journal_name(CREATE, path, "");
    return 0;
}

EXPORT int symlinkat(const char *target, int folder, const char *path) {
    char full[PATH_MAX];
    if (keep_name(folder, path)) return -1;
    if (!is_watching() || !resolve(folder, path, false, full)) return REAL(symlinkat)(target, folder, path);
    return in_mode(UP) ? view_link(target, full, true)
                       : after_linking(REAL(symlinkat)(target, folder, path), full);
}
EXPORT int symlink(const char *target, const char *path) { return symlinkat(target, AT_FDCWD, path); }

EXPORT int linkat(int from_folder, const char *from, int folder, const char *path, int flags) {
    char source[PATH_MAX] = "", full[PATH_MAX];
    int how = flags & AT_SYMLINK_FOLLOW ? 0 : AT_SYMLINK_NOFOLLOW;
    if (keep_original(from_folder, from, how, false) || keep_name(folder, path)) return -1;
    if (!is_watching() || !resolve(folder, path, false, full))
        return REAL(linkat)(from_folder, from, folder, path, flags);
    if (!in_mode(UP)) return after_linking(REAL(linkat)(from_folder, from, folder, path, flags), full);
    resolve(from_folder, from, flags & AT_SYMLINK_FOLLOW, source);
    return view_link(source, full, false);
}
EXPORT int link(const char *from, const char *path) { return linkat(AT_FDCWD, from, AT_FDCWD, path, 0); }

/* ---- Attributes ---- */

#define CHANGE(folder, path, flags, call)                                                                    \
    ({                                                                                                       \
        char buffer[PATH_MAX];                                                                               \
        const char *seen = view_for_attributes(folder, path, flags, buffer);                                 \
        keep_original(folder, path, flags, false) ? -1 : seen || !path ? (call) : 0;                         \
    })

EXPORT int fchmodat(int folder, const char *path, mode_t mode, int flags) {
    return CHANGE(folder, path, flags, REAL(fchmodat)(folder, seen, mode, flags));
}
EXPORT int chmod(const char *path, mode_t mode) { return fchmodat(AT_FDCWD, path, mode, 0); }
EXPORT int fchownat(int folder, const char *path, uid_t user, gid_t group, int flags) {
    return CHANGE(folder, path, flags, REAL(fchownat)(folder, seen, user, group, flags));
}
EXPORT int chown(const char *path, uid_t user, gid_t group) {
    return fchownat(AT_FDCWD, path, user, group, 0);
}
EXPORT int lchown(const char *path, uid_t user, gid_t group) {
    return fchownat(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW);
}

/* The file stays the run's own, though its time is another. */
#define CHANGE_TIMES(folder, path, flags, call)                                                              \
    CHANGE(folder, path, flags, ({                                                                           \
               int how = O_PATH | O_CLOEXEC | (flags & AT_SYMLINK_NOFOLLOW ? O_NOFOLLOW : 0);                \
               int fd = is_keeping() && seen ? syscall(SYS_openat, folder, seen, how) : -1;                  \
               int64_t own = fd >= 0 ? size_if_own(fd) : -1;                                                 \
               int result = (call);                                                                          \
               if (own >= 0) renew_stamp(fd, own);                                                           \
               if (fd >= 0) raw_close(fd);                                                                   \
               result;                                                                                       \
           }))

EXPORT int utimensat(int folder, const char *path, const struct timespec times[2], int flags) {
    return CHANGE_TIMES(folder, path, flags, REAL(utimensat)(folder, seen, times, flags));
}
EXPORT int utimes(const char *path, const struct timeval times[2]) {
    return CHANGE_TIMES(AT_FDCWD, path, 0, REAL(utimes)(seen, times));
}
EXPORT int utime(const char *path, const struct utimbuf *times) {
    return CHANGE_TIMES(AT_FDCWD, path, 0, REAL(utime)(seen, times));
}
EXPORT int setxattr(const char *path, const char *name, const void *value, size_t size, int flags) {
    return CHANGE(AT_FDCWD, path, 0, REAL(setxattr)(seen, name, value, size, flags));
}

/* ---- Threads and programs ---- */

struct start {
    void *(*function)(void *), *argument;
    int64_t born;
};

static void *start_thread(void *given) {
    struct start start = *(struct start *)given;
    free(given);
    born = start.born;
    return start.function(start.argument);
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *),
                          void *argument) {
    struct start *start = is_journalling() ? malloc(sizeof *start) : NULL;
    if (!start) return REAL(pthread_create)(thread, attributes, function, argument);
    *start = (struct start){function, argument, birth()};
    int error = REAL(pthread_create)(thread, attributes, start_thread, start);
    if (error) free(start);
    return error;
}

static size_t count_of(char *const *list) {
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

/* A child is guarded whatever environment the script gives it. */
static char *const *with_guard(const char *program, char *const *given, char **list, char *preload,
                               char *address) {
    if (!shared) return given;
    const char *others = "";
    char **next = list;
    if (in_mode(RECORDING)) note('X', program, "");
    for (; given && *given; given++)
        if (!strncmp(*given, "LD_PRELOAD=", 11))
            others = *given + 11;
        else if (strncmp(*given, VARIABLE "=", sizeof VARIABLE))
            *next++ = *given;
    bool has_it = strstr(others, shared->library);
    if (join(preload, "LD_PRELOAD=", has_it ? "" : shared->library, *others && !has_it ? ":" : "") &&
        join(preload, preload, "", others))
        *next++ = preload;
    join(*next++ = address, VARIABLE, "=", shared->address);
    *next = NULL;
    return list;
}

/* `call` uses `seen` and `guarded`. */
#define START(program, environment, call)                                                                    \
    ({                                                                                                       \
        char *list[count_of(environment) + 3], preload[PATH_MAX], address[PATH_MAX], buffer[PATH_MAX];       \
        int how = 0;                                                                                         \
        char *const *guarded = with_guard(program, environment, list, preload, address);                     \
        const char *seen = strchr(program, '/') ? look_up(AT_FDCWD, program, &how, buffer) : NULL;           \
        if (!seen || strncmp(seen, shared ? shared->private_folder : "",                                     \
                             shared ? strlen(shared->private_folder) : 0))                                   \
            seen = program;                                                                                  \
        call;                                                                                                \
    })

EXPORT int execve(const char *program, char *const arguments[], char *const environment[]) {
    return START(program, environment, REAL(execve)(seen, arguments, guarded));
}
EXPORT int execvpe(const char *program, char *const arguments[], char *const environment[]) {
    return START(program, environment, REAL(execvpe)(seen, arguments, guarded));
}
EXPORT int execv(const char *program, char *const arguments[]) { return execve(program, arguments, environ); }
EXPORT int execvp(const char *program, char *const arguments[]) {
    return execvpe(program, arguments, environ);
}

EXPORT int posix_spawn(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                       const posix_spawnattr_t *attributes, char *const arguments[],
                       char *const environment[]) {
    return START(program, environment,
                 REAL(posix_spawn)(child, seen, actions, attributes, arguments, guarded));
}
EXPORT int posix_spawnp(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions,
                        const posix_spawnattr_t *attributes, char *const arguments[],
                        char *const environment[]) {
    return START(program, environment,
                 REAL(posix_spawnp)(child, seen, actions, attributes, arguments, guarded));
}

/* These two start their shell without passing through the functions above. */
static void mend_environment(void) {
    if (!shared) return;
    char *list[count_of(environ) + 3], preload[PATH_MAX], address[PATH_MAX];
    with_guard("/bin/sh", environ, list, preload, address);
    setenv("LD_PRELOAD", strchr(preload, '=') + 1, true);
    setenv(VARIABLE, shared->address, true);
}
EXPORT int system(const char *command) { return mend_environment(), REAL(system)(command); }
EXPORT FILE *popen(const char *command, const char *mode) {
    return mend_environment(), REAL(popen)(command, mode);
}

/* The memory that a rank's processes share: a table of facts about paths, and notes for Python to read. */
#include "guard.h"

struct shared *shared;

enum { MOST_PROBES = 256, MOST_LINKS = 40 };
#define HASH_START 0xcbf29ce484222325
#define HASH_STEP(hash, byte) (((hash) ^ (unsigned char)(byte)) * 0x100000001b3)

EXPORT void *tp_attach(const char *address) {
    struct stat status;
    int fd = raw_open(address, O_RDWR, 0);
    bool fits = fd >= 0 && !raw_fstat(fd, &status) && status.st_size == sizeof *shared;
    struct shared *found =
        fits ? mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    raw_close(fd);
    shared = found != MAP_FAILED && found->magic == MAGIC ? found : NULL;
    return shared;
}

EXPORT void tp_detach(void) { shared = NULL; }

static struct entry *find(uint64_t key, bool adds) {
    for (uint64_t probe = 0; probe < MOST_PROBES; probe++) {
        struct entry *entry = &shared->entries[((key >> 24) + probe) % ENTRIES];
        if (!entry->key && !adds) return NULL;
        if (!entry->key) __sync_bool_compare_and_swap(&entry->key, 0, key);
        if (entry->key == key) return entry;
    }
    return NULL;
}

uint64_t hash_of(const char *path) {
    uint64_t hash = HASH_START;
    while (*path) hash = HASH_STEP(hash, *path++);
    return hash;
}

EXPORT struct entry *tp_entry(const char *path, bool adds) { return find(hash_of(path), adds); }

EXPORT void tp_clear_flags(uint32_t flags) {
    for (struct entry *entry = shared->entries; entry < shared->entries + ENTRIES; entry++)
        if (entry->flags & flags) __atomic_fetch_and(&entry->flags, ~flags, __ATOMIC_SEQ_CST);
}

uint32_t flags_of(const char *path) {
    struct entry *entry = tp_entry(path, false);
    return entry ? entry->flags : 0;
}

uint32_t inherited_flags(const char *path) {
    uint32_t flags = 0;
    for (uint64_t hash = HASH_START; *path;) {
        hash = HASH_STEP(hash, *path++);
        struct entry *entry = *path == '/' || !*path ? find(hash, false) : NULL;
        if (entry) flags = (entry->flags & MOUNT ? flags & ~NEW_DISK : flags) | entry->flags;
    }
    return flags;
}

int set_flags(const char *path, uint32_t set, uint32_t cleared) {
    struct entry *entry = tp_entry(path, set);
    if (!entry) return set ? fail(ENOSPC) : 0;
    __atomic_fetch_and(&entry->flags, ~cleared, __ATOMIC_SEQ_CST);
    __atomic_fetch_or(&entry->flags, set, __ATOMIC_SEQ_CST);
    return 0;
}

/* Two strings, each with its terminator. The second half of the space is for repeated lines. */
void note(char kind, const char *path, const char *more) {
    size_t length = strlen(path) + 1, size = 1 + length + strlen(more) + 1;
    if (shared->noted + size > NOTES / 2) return;
    char *place = shared->notes + ADD(shared->noted, size);
    strcpy(place + 1 + length, more);
    strcpy(place + 1, path);
    *place = kind;
}

bool join(char *out, const char *first, const char *separator, const char *second) {
    if (strlen(first) + strlen(separator) + strlen(second) >= PATH_MAX) return false;
    strcpy(stpcpy(out == first ? out + strlen(out) : stpcpy(out, first), separator), second);
    return true;
}

/* What follows the folder in the path, which may be nothing. NULL if the path lies elsewhere. */
const char *below(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (!path[length] || path[length] == '/') ? path + length : NULL;
}

bool read_link(const char *path, char *out) {
    long length = syscall(SYS_readlinkat, AT_FDCWD, path, out, PATH_MAX - 1);
    out[length < 0 ? 0 : length] = 0;
    return length > 0;
}

bool path_of(int fd, char *out) {
    char link[40] = "/proc/thread-self/cwd";
    if (fd != AT_FDCWD) snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    return read_link(link, out) && *out == '/';
}

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

/* Not the kernel's files, nor what Python and torch keep for themselves and make again when it is missing. */
bool is_users(const char *path) {
    if (starts_with(path, "/dev/") &&
        (!starts_with(path, "/dev/shm/") || starts_with(path, "/dev/shm/torch_") ||
         starts_with(path, "/dev/shm/nccl-") || starts_with(path, "/dev/shm/sem.")))
        return false;
    if (starts_with(path, "/proc/") || starts_with(path, "/sys/") || starts_with(path, "/memfd:"))
        return false;
    if (strstr(path, "/__pycache__") || strstr(path, "/pymp-") || strstr(path, "/torchinductor_"))
        return false;
    return !strstr(path, "/" TRASH_PREFIX);
}

bool is_guarded(const char *path) { return is_users(path) && !(inherited_flags(path) & UNGUARDED); }

/* Makes `path` absolute and free of links, in place. Its last parts need not exist. */
static bool resolve_folder(char *path) {
    char rest[PATH_MAX];
    strcpy(rest, path);
    for (char *end = rest + strlen(rest);; end = memrchr(rest, '/', end - rest)) {
        char kept = *end;
        *end = 0;
        int fd = raw_open(*rest ? rest : "/", O_PATH | O_DIRECTORY, 0);
        *end = kept;
        if (fd < 0 && end == rest) return false;
        if (fd < 0) continue;
        bool is_known = path_of(fd, path);
        raw_close(fd);
        if (!strcmp(path, "/")) *path = 0;
        return is_known && join(path, path, "", end);
    }
}

/* The one name by which the guard knows a file. */
bool resolve_any(int folder, const char *path, bool follows, char *out) {
    char name[PATH_MAX];
    int error = errno;
    bool is_good =
        path && *path &&
        (*path == '/' ? join(out, path, "", "") : path_of(folder, out) && join(out, out, "/", path));
    for (int links = 0; is_good && links < MOST_LINKS; links++) {
        for (size_t length = strlen(out); length > 1 && out[length - 1] == '/';) out[--length] = 0;
        char *slash = strrchr(out, '/');
        strcpy(name, slash + 1);
        if (!strcmp(name, ".") || !strcmp(name, "..")) {
            is_good = resolve_folder(out) && *out;
            break;
        }
        *slash = 0;
        is_good = resolve_folder(out) && join(out, out, "/", name);
        uint32_t flags = is_good && in_mode(UP) ? flags_of(out) : 0;
        if (!is_good || !follows || flags & (GONE | ALIAS)) break;
        char link[PATH_MAX];
        if (!join(link, flags & PRIVATE ? shared->private_folder : "", "", out) || !read_link(link, name))
            break;
        *strrchr(out, '/') = 0;
        is_good = *name == '/' ? join(out, name, "", "") : join(out, out, "/", name);
    }
    errno = error;
    return is_good;
}

/* False if the file is none of the guard's business. */
bool resolve(int folder, const char *path, bool follows, char *out) {
    return resolve_any(folder, path, follows, out) && is_guarded(out);
}

void make_parents(const char *path, mode_t mode) {
    char folder[PATH_MAX];
    strcpy(folder, path);
    for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        syscall(SYS_mkdirat, AT_FDCWD, folder, mode);
    }
}

int copy_file(const char *from, const char *to) {
    struct stat status;
    int source = raw_open(from, O_RDONLY, 0);
    if (source < 0 || raw_fstat(source, &status)) return -1;
    int target = raw_open(to, O_WRONLY | O_CREAT | O_EXCL, status.st_mode & 0777);
    long sent = target < 0 ? -1 : 1;
    while (sent > 0) sent = syscall(SYS_sendfile, target, source, NULL, 1 << 30);
    int error = errno;
    raw_close(source);
    if (raw_close(target) && !sent) return -1; /* NFS may report a full disk only now. */
    return sent ? fail(error) : 0;
}

/* Makes the descriptor lead to another file. */
int reopen(int fd, const char *path, int flags) {
    int other = raw_open(path, flags, 0666);
    if (other < 0) return -1;
    syscall(SYS_dup3, other, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    forget_descriptor(fd);
    return raw_close(other);
}

/* Stops at the first name for which `visit` does not return 0, and returns that value. */
int each_name(const char *folder, int (*visit)(const char *, void *), void *context) {
    _Alignas(struct dirent) char buffer[2048];
    int fd = raw_open(folder, O_RDONLY | O_DIRECTORY, 0), result = 0;
    for (long size; fd >= 0 && !result && (size = syscall(SYS_getdents64, fd, buffer, sizeof buffer)) > 0;)
        for (long at = 0; at < size && !result; at += ((struct dirent *)(buffer + at))->d_reclen) {
            const char *name = ((struct dirent *)(buffer + at))->d_name;
            if (strcmp(name, ".") && strcmp(name, "..")) result = visit(name, context);
        }
    int error = errno;
    raw_close(fd);
    errno = error;
    return result;
}

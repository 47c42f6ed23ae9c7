/* Under `torchpass verify`: tells the run's own changes to a file from those of any other process.
 *
 * A file's stamp has its inode, size and time after the run's latest change. It is renewed only if it was
 * right before that change. So a file that differs from its stamp may hold what another process has written.
 */
#include "guard.h"

#include <stdio_ext.h>

struct stamp {
    uint64_t inode;
    int64_t size, modified;
};

static struct stamp stamp_of(const struct stat *status) {
    return (struct stamp){status->st_ino, status->st_size,
                          status->st_mtim.tv_sec * SECOND + status->st_mtim.tv_nsec};
}

static int open_stamp(int fd, const struct stat *status, int flags) {
    char entry[PATH_MAX];
    uint64_t key = status->st_ino ^ local_disk_of(fd) << 32;
    return entry_path(entry, key, "stamp") ? raw_open(entry, flags, 0600) : -1;
}

enum stamp_state check_stamp(int fd, const struct stat *status) {
    struct stamp now = stamp_of(status), kept = now; /* One that is still empty is being written. */
    int file = open_stamp(fd, status, O_RDONLY);
    if (file < 0) return NO_STAMP;
    syscall(SYS_read, file, &kept, sizeof kept);
    raw_close(file);
    return memcmp(&now, &kept, sizeof now) ? STAMP_DIFFERS : STAMP_MATCHES;
}

void write_stamp(int fd, const struct stat *status) {
    struct stamp now = stamp_of(status);
    int file = open_stamp(fd, status, O_WRONLY | O_CREAT);
    if (file >= 0) syscall(SYS_write, file, &now, sizeof now), raw_close(file);
}

static bool is_named_file(int fd, struct stat *status) {
    return !raw_fstat(fd, status) && S_ISREG(status->st_mode) && status->st_nlink;
}

/* Before a change: the file's size, or -1 if it may hold what another process has written. */
int64_t size_if_own(int fd) {
    struct stat status;
    int error = errno;
    bool is_own =
        is_named_file(fd, &status) && (!status.st_size || check_stamp(fd, &status) == STAMP_MATCHES);
    errno = error;
    return is_own ? status.st_size : -1;
}

/* After it. A file that is longer than the change explains has been appended to meanwhile. */
void renew_stamp(int fd, int64_t largest_size) {
    struct stat status;
    int error = errno;
    if (is_named_file(fd, &status) && status.st_size <= largest_size) write_stamp(fd, &status);
    errno = error;
}

/* stdio's own writes cannot be seen. A stream that has itself come to the file's end has written it. */
int flush_and_stamp(FILE *stream, int (*flush)(FILE *)) {
    int fd = stream->_fileno;
    int64_t size = size_if_own(fd), pending = __fpending(stream);
    int result = flush(stream), error = errno;
    if (!(syscall(SYS_fcntl, fd, F_GETFL) & O_APPEND))
        renew_stamp(fd, syscall(SYS_lseek, fd, 0, SEEK_CUR));
    else if (size >= 0)
        renew_stamp(fd, size + pending);
    errno = error;
    return result;
}

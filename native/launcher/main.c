/* Runs between the host process and each program that it starts.
 *
 *   agentenv-launcher --parent PID [--oom-score N] -- PROGRAM ARGUMENTS...
 *   agentenv-launcher --look-up PATH
 *
 * The second form only looks a path up, which the host process must not do on its own mount. */
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { EXIT_CANNOT_LAUNCH = 127 };

static int fail(const char *doing, const char *what) {
    (void)fprintf(stderr, "Cannot %s %s: %s\n", doing, what, strerror(errno));
    return EXIT_CANNOT_LAUNCH;
}

/* Only a preference, so a host that refuses it is no reason to stop. */
static void set_oom_score(const char *score) {
    int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (fd >= 0) {
        (void)!write(fd, score, strlen(score));
        close(fd);
    }
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"parent", required_argument, NULL, 'p'},
                                            {"oom-score", required_argument, NULL, 'o'},
                                            {"look-up", required_argument, NULL, 'l'},
                                            {0}};
    long parent = 0;
    for (int option; (option = getopt_long(argc, argv, "+", options, NULL)) != -1;) {
        if (option == 'p')
            parent = strtol(optarg, NULL, 10);
        else if (option == 'o')
            set_oom_score(optarg);
        else if (option == 'l')
            return access(optarg, F_OK) != 0;
        else
            return EXIT_CANNOT_LAUNCH;
    }
    if (optind == argc)
        return EXIT_CANNOT_LAUNCH;

    /* Last, as a change of user clears the signal. A parent that died first would never send it. */
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) < 0)
        return fail("confine", argv[optind]);
    if (getppid() != parent)
        return EXIT_CANNOT_LAUNCH;
    execvp(argv[optind], argv + optind);
    return fail("run", argv[optind]);
}

#include "process/shell.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "process/console.h"
#include "process/pipes.h"
#include "process/shell_files.h"

/*
 * Bash ignores a SIGINT that comes while it waits for a child, unless the child dies of it too.
 * So the shell is sent a signal that nothing uses, whose trap runs after the wait and interrupts.
 */
#define SETUP "trap '\\command kill -INT $$' 16\nunset HISTFILE MAILCHECK\nset +H\nset +o history\n"
enum { SIGNAL_STOP_CALL = 16, FIRST_NUDGE_MS = 250, LAST_NUDGE_MS = 4000 };

struct call {
    struct shell *shell; /* NULL once it has ended. */
    struct call *next;
    struct console console;
    struct outcome outcome;
    struct buffer request;
    uint64_t started_us;
    bool started;
};

struct shell {
    struct shells *all;
    struct shell *next;
    char *name;
    struct shell_folder folder;
    struct child child;
    struct cgroup *group;
    int input;
    struct watch status;
    char token[32], heard[256];
    struct call *calls; /* The first is running, or about to. */
    struct timer timer;
    uint64_t nudge_ms; /* Not 0 while the running call is being stopped. */
    uint64_t epoch;
    bool closed;
    struct stream *closer;
};

static void start_next(struct timer *timer);

static struct loop *loop_of(const struct shell *shell) {
    return shell->all->children->loop;
}

static void on_drained(struct console *console) {
    struct call *call = CONTAINER(console, struct call, console);
    console_report(console, &call->outcome);
    console_free(console);
    buffer_free(&call->request);
    free(call);
}

/* Takes a call out of the queue. It frees itself once its output has gone. */
static void end_call(struct call *call, int error, enum step step) {
    struct shell *shell = call->shell;
    struct call **at = &shell->calls;
    while (*at != call)
        at = &(*at)->next;
    *at = call->next;
    call->shell = NULL;
    if (call->started) {
        call->outcome.duration_us = monotonic_us() - call->started_us;
        if (shell->nudge_ms)
            outcome_set_status(&call->outcome, SIGKILL);
        if (shell->group && cgroup_oom_killed(shell->group))
            call->outcome.flags |= EXIT_OOM_KILLED;
        shell->nudge_ms = 0;
        timer_start(loop_of(shell), &shell->timer, 0, start_next);
    }
    if (error)
        console_fail(&call->console, error, step);
    console_end(&call->console);
}

static struct call *running(const struct shell *shell) {
    return shell->calls && shell->calls->started ? shell->calls : NULL;
}

/* An interrupt can make the shell drop input, so the request has no quotes to leave open. */
static void ask_status(struct shell *shell, const char *before) {
    char lines[512];
    snprintf(shell->token, sizeof shell->token, "@agentenv%" PRIu64 ":", ++shell->all->serial);
    int size = snprintf(lines, sizeof lines, "%s\n\\command echo %s$?.\n", before, shell->token);
    write_all(shell->input, lines, (size_t)size);
}

static void on_status(struct watch *watch, uint32_t events) {
    (void)events;
    enum { KEPT = 64 };
    struct shell *shell = CONTAINER(watch, struct shell, status);
    size_t size = strlen(shell->heard);
    if (size > KEPT) {
        memmove(shell->heard, shell->heard + size - KEPT, KEPT + 1);
        size = KEPT;
    }
    int count = checked(read(watch->fd, shell->heard + size, sizeof shell->heard - size - 1));
    if (count <= 0) {
        if (count != -EAGAIN)
            watch_close(loop_of(shell), watch);
        return;
    }
    shell->heard[size + (size_t)count] = '\0';
    const char *found = strstr(shell->heard, shell->token);
    struct call *call = running(shell);
    if (call && found && strchr(found, '.')) {
        call->outcome.code = (uint32_t)number_after(found, shell->token);
        end_call(call, 0, STEP_OTHER);
    }
}

/* Moves the shell to a new cgroup, away from the processes that it has started. */
static void leave_children(struct shell *shell, bool kill) {
    struct cgroup *old = shell->group, *fresh;
    if (cgroup_task_count(old) <= 1 || cgroup_take(old->all, &fresh) < 0)
        return;
    if (cgroup_adopt(fresh, shell->child.pid) < 0) {
        fresh->spent = true;
        cgroup_release(fresh);
        return;
    }
    shell->group = fresh;
    old->owner = shell;
    if (kill)
        cgroup_kill(old);
    cgroup_release(old);
}

/* Stops the running call. A shell that will not stop is killed, and starts afresh. */
static void nudge(struct timer *timer) {
    struct shell *shell = CONTAINER(timer, struct shell, timer);
    shell->nudge_ms = shell->nudge_ms ? shell->nudge_ms * 2 : FIRST_NUDGE_MS;
    if (shell->nudge_ms > LAST_NUDGE_MS) {
        cgroup_kill(shell->group);
        kill(shell->child.pid, SIGKILL);
        return;
    }
    kill(shell->child.pid, SIGNAL_STOP_CALL);
    leave_children(shell, true);
    ask_status(shell, "");
    timer_start(loop_of(shell), timer, shell->nudge_ms, nudge);
}

static void on_timeout(struct timer *timer) {
    CONTAINER(timer, struct shell, timer)->calls->outcome.flags |= EXIT_TIMED_OUT;
    nudge(timer);
}

static void destroy(struct shell *shell) {
    struct shell **at = &shell->all->list;
    while (*at != shell)
        at = &(*at)->next;
    *at = shell->next;
    timer_stop(loop_of(shell), &shell->timer);
    shell_folder_remove(&shell->folder);
    if (shell->closer)
        stream_close(shell->closer, NULL, 0);
    free(shell->name);
    free(shell);
}

static void on_exited(struct child *child, int status, const struct launch_failure *failure) {
    struct shell *shell = CONTAINER(child, struct shell, child);
    struct call *call = running(shell);
    if (call) {
        outcome_set_status(&call->outcome, status);
        end_call(call, failure->error, failure->step);
    }
    close_fd(&shell->input);
    watch_close(loop_of(shell), &shell->status);
    shell->group->owner = shell->closed ? NULL : shell;
    cgroup_release(shell->group);
    shell->group = NULL;
    if (shell->closed)
        destroy(shell);
}

static int start_shell(struct shell *shell, struct reader *request) {
    static const char *const plain[] = {"/bin/sh", "+m", "-i", NULL};
    const struct system *system = shell->all->system;
    struct launch launch;
    struct stdio stdio;
    int error = launch_read(&launch, request);
    if (!error) {
        launch.fallback = plain;
        error = stdio_open_pipes(&stdio, system, 3);
        memcpy(launch.stdio, stdio.child, sizeof launch.stdio);
        if (!error)
            error = child_start(shell->all->children, &shell->child, &launch, &shell->group);
        stdio_close(&stdio, system, error != 0);
    }
    launch_free(&launch);
    if (error)
        return error;
    shell->epoch = shell->all->epoch;
    shell->input = stdio.agent[0];
    shell->status = (struct watch){.fd = stdio.agent[1], .ready = on_status};
    watch_set(loop_of(shell), &shell->status, EPOLLIN);
    write_all(shell->input, SETUP, sizeof SETUP - 1);
    return 0;
}

static void start_next(struct timer *timer) {
    struct shell *shell = CONTAINER(timer, struct shell, timer);
    struct call *call = shell->calls;
    if (!call)
        return;
    call->started = true;
    call->started_us = monotonic_us();
    struct reader request = {.data = buffer_data(&call->request), .size = call->request.size};
    uint64_t timeout_ms = get_u64(&request);
    const char *script = get_text(&request), *identity = get_text(&request);

    int error = 0, outputs[2];
    if (shell->child.pid)
        leave_children(shell, false);
    else
        error = start_shell(shell, &request);
    /* A shell from an earlier epoch still has the variables that named that sandbox. */
    const char *preamble = shell->epoch == shell->all->epoch ? "" : identity;
    if (error || (error = shell_folder_fill(&shell->folder, preamble, script, outputs))) {
        end_call(call, error, STEP_OTHER);
        return;
    }
    shell->epoch = shell->all->epoch;
    for (int i = 0; i < 2; i++)
        call->console.lanes[i].pipe.fd = outputs[i];
    console_work(&call->console);

    char line[320];
    const char *path = shell->folder.path;
    snprintf(line, sizeof line, ". %s/command </dev/null >|%s/out 2>|%s/err", path, path, path);
    ask_status(shell, line);
    if (timeout_ms)
        timer_start(loop_of(shell), timer, timeout_ms, on_timeout);
}

static void on_changed(struct stream *stream) {
    console_work(&((struct call *)stream->owner)->console);
}

static void on_cancelled(struct stream *stream) {
    struct call *call = stream->owner;
    console_detach(&call->console, stream);
    if (call->shell && !call->started)
        end_call(call, 0, STEP_OTHER);
}

/* The only message is the one that stops the call. */
static void on_control(struct stream *stream, struct reader *message) {
    (void)message;
    struct call *call = stream->owner;
    if (call->shell && !call->started)
        end_call(call, -ECANCELED, STEP_OTHER);
    else if (call->shell && !call->shell->nudge_ms)
        nudge(&call->shell->timer);
}

static struct shell *find(const struct shells *all, const char *name) {
    struct shell *shell = all->list;
    while (shell && (shell->closed || strcmp(shell->name, name) != 0))
        shell = shell->next;
    return shell;
}

void shell_run(struct shells *all, struct stream *stream, struct reader *request) {
    static const struct stream_ops ops = {on_changed, on_control, on_cancelled};
    const char *name = get_text(request);
    struct shell *shell = find(all, name);
    /* An empty script does not wait its turn, so attaching to a busy shell returns at once. */
    struct reader rest = *request;
    get_u64(&rest);
    if (shell && shell->child.pid && shell->calls && !*get_text(&rest)) {
        stream_close(stream, &(struct outcome){0}, sizeof(struct outcome));
        return;
    }
    if (!shell) {
        shell = allocate(sizeof *shell);
        *shell = (struct shell){
            .all = all, .next = all->list, .name = copy_text(name), .child.exited = on_exited};
        shell_folder_name(&shell->folder, ++all->serial);
        all->list = shell;
    }
    struct call *call = allocate(sizeof *call), **last = &shell->calls;
    call->shell = shell;
    buffer_append(&call->request, request->data, request->size);
    console_init(&call->console, loop_of(shell), (int[]){-1, -1, -1}, on_drained);
    stream->ops = &ops;
    stream->owner = call;
    console_attach(&call->console, stream);
    while (*last)
        last = &(*last)->next;
    *last = call;
    if (shell->calls == call)
        timer_start(loop_of(shell), &shell->timer, 0, start_next);
}

static void on_closer_changed(struct stream *stream) {
    (void)stream;
}

static void on_closer_cancelled(struct stream *stream) {
    ((struct shell *)stream->owner)->closer = NULL;
}

void shell_close(struct shells *all, struct stream *stream, struct reader *request) {
    static const struct stream_ops ops = {on_closer_changed, NULL, on_closer_cancelled};
    struct shell *shell = find(all, get_text(request));
    if (!shell) {
        stream_close(stream, NULL, 0);
        return;
    }
    stream->ops = &ops;
    stream->owner = shell;
    shell->closer = stream;
    shell->closed = true;
    while (shell->calls)
        end_call(shell->calls, -ECANCELED, STEP_OTHER);
    cgroups_kill_owned(all->children->cgroups, shell);
    if (shell->child.pid) {
        cgroup_kill(shell->group);
        kill(shell->child.pid, SIGKILL);
    } else {
        destroy(shell);
    }
}

/** The commands that give an image what E2B's templates have. A client's text is only ever an argument. */

/** A template may have set a PATH that lacks the system's own folders. */
function script(text: string, ...args: string[]): string[] {
  const path = "PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
  return ["/bin/sh", "-ec", `${path}\n${text}`, "sh", ...args];
}

/** Runs a client's command as E2B does: in a login shell, and at home unless there is a WORKDIR. */
export function inLoginShell(command: string, { atHome }: { atHome: boolean }): string[] {
  const text = `${atHome ? 'cd "$HOME" 2>/dev/null' : ""}
if [ -x /bin/bash ]; then exec /bin/bash -l -c "$1"; fi
exec /bin/sh -l -c "$1"`;
  return ["/bin/sh", "-c", text, "sh", command];
}

/** With an `x` for its password, an account would need a line in /etc/shadow, or PAM refuses it. */
const ADD_USER = `
if ! id -u -- "$1" >/dev/null 2>&1; then
  shell=/bin/bash
  [ -x $shell ] || shell=/bin/sh
  mkdir -p /home /etc
  touch /etc/passwd /etc/group
  if command -v useradd >/dev/null; then
    useradd -m -s $shell -- "$1"
  else
    id=1000
    while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "$1:*:$id:$id::/home/$1:$shell" >>/etc/passwd
    grep -q "^$1:" /etc/group || echo "$1:x:$id:" >>/etc/group
    mkdir -p "/home/$1"
    [ ! -d /etc/skel ] || [ -n "$(ls -A "/home/$1")" ] || cp -a /etc/skel/. "/home/$1"
    chown -hR $id:$id "/home/$1"
  fi
fi`;

export function addUser(name: string): string[] {
  return script(ADD_USER, name);
}

/**
 * The /etc/profile of Debian and Alpine sets a fixed PATH, which would replace the
 * template's. As on E2B, a login shell also reads `.bashrc`.
 */
const SET_UP_PROFILE = `
if [ -f /etc/profile ] && command -v sed >/dev/null && ! grep -q given_path /etc/profile; then
  profile=$(sed -E 's,^( *(export )?PATH=)"?/usr/local/s?bin:[^$;]*$,\\1$given_path,' /etc/profile)
  printf '%s\\n' 'given_path=$PATH' "$profile" >/etc/profile
  cat >>/etc/profile <<'END'
unset given_path
if [ -n "\${BASH_VERSION-}" ]; then
  export SHELL=/bin/bash
  [ ! -f ~/.bashrc ] || . ~/.bashrc
fi
END
fi`;

/** Adds the default user, who may use sudo, and sets up login shells. */
export const PREPARE_SYSTEM = script(
  `${ADD_USER}${SET_UP_PROFILE}
mkdir -p /etc/sudoers.d
echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >/etc/sudoers.d/e2b
chmod 440 /etc/sudoers.d/e2b`,
  "user",
);

/** The programs that E2B's builder methods and its SDKs run. Most builds can do without them. */
export const INSTALL_TOOLS = script(`
has() { command -v "$1" >/dev/null; }
missing=
for name in bash sudo git curl; do has $name || missing="$missing $name"; done
has pgrep || missing="$missing procps"
[ -n "$missing" ] || exit 0
set -- $missing ca-certificates
export DEBIAN_FRONTEND=noninteractive
if has apt-get; then apt-get -qq update && apt-get -qq install -y --no-install-recommends "$@" && exit
elif has apk; then apk add --no-cache "$@" && exit
elif has dnf; then dnf -q install -y "$@" && exit
elif has pacman; then pacman -Sy --noconfirm --needed "$@" && exit
fi
echo "Warning: this image lacks$missing, and they could not be installed"`);

/** On E2B the default user can install programs, and has `/code` to work in. */
export const OPEN_FOLDERS = script(`
mkdir -p /home/user /usr/local /code
chown -R "$(id -u user):$(id -g user)" /home/user
chmod -R 777 /usr/local /code`);

/** The host does not know where a user's home is, so a copy reaches it through this link. */
export const HOME_LINK = "/tmp/.e2b-home";
export const LINK_HOME = script(`ln -s "$HOME" ${HOME_LINK}`);
export const UNLINK_HOME = script(`rm ${HOME_LINK}`);

/** The SDKs' `waitForPort` calls `ss`, which few images have. This reads the same tables. */
export function withoutSs(readyCommand: string): string {
  const port = /^\[ -n "\$\(ss -Htuln sport = :(\d+)\)" \]$|^ss -tuln \| grep :(\d+)$/
    .exec(readyCommand)
    ?.slice(1)
    .join("");
  if (!port) return readyCommand;
  const hex = Number(port).toString(16).toUpperCase().padStart(4, "0");
  const tables = "/proc/net/tcp /proc/net/tcp6 /proc/net/udp /proc/net/udp6";
  return `grep -qsE ':${hex} [0:]+ (0A|07) ' ${tables}`;
}

/** The guest kernel's command line, less what a particular VMM adds. */
export const KERNEL_ARGUMENTS: readonly string[] = [
  "console=ttyS0",
  "quiet",
  // A panic ends the VMM at once, which is how the host learns of it.
  "panic=-1",
  "pci=off",
  "i8042.noaux",
  "i8042.nomux",
  "i8042.nopnp",
  "i8042.dumbkbd",
  // A page that the balloon gave back reads as its old content, so the guest must not trust it.
  "init_on_free=0",
  // Clearing each allocation would only turn shared pages into private ones.
  "init_on_alloc=0",
];

/** Every guest's view of its link. native/relay/address.c holds the same addresses. */
export const GUEST_LINK = {
  address4: "192.0.0.2",
  prefix4: 29,
  gateway4: "192.0.0.1",
  address6: "fd61:6765:6e74::2",
  prefix6: 64,
  gateway6: "fd61:6765:6e74::1",
  dns: ["192.0.0.1"],
  mtu: 65520,
};

#include "pjrt/message.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "base/memory.h"

// On the socket a message is its length, then its fields. A field is its name, a NUL, its length, its bytes and a NUL.

void message_add(Message *message, const char *name, const void *bytes, size_t count) {
  text_append_bytes(&message->encoded, name, strlen(name) + 1);
  text_append_bytes(&message->encoded, &count, sizeof count);
  text_append_bytes(&message->encoded, bytes, count);
  text_append_bytes(&message->encoded, "", 1);
}

void message_add_string(Message *message, const char *name, const char *string) {
  message_add(message, name, string, strlen(string));
}

const char *message_field(const Message *message, const char *name, size_t *count) {
  const Text *encoded = &message->encoded;
  for (size_t at = 0, length; at < encoded->length; at += length + 1) {
    const char *found = encoded->data + at;
    at += strlen(found) + 1 + sizeof length;
    if (at > encoded->length) break;
    memcpy(&length, encoded->data + at - sizeof length, sizeof length);
    if (length >= encoded->length - at) break;
    if (strcmp(found, name) != 0) continue;
    if (count) *count = length;
    return encoded->data + at;
  }
  return NULL;
}

void message_destroy(Message *message) { text_destroy(&message->encoded); }

static bool send_all(int socket, const void *bytes, size_t count) {
  for (size_t done = 0; done < count;) {
    ssize_t sent = send(socket, (const char *)bytes + done, count - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    done += (size_t)MAX(sent, 0);
  }
  return true;
}

static bool receive_all(int socket, void *bytes, size_t count) {
  for (size_t done = 0; done < count;) {
    ssize_t received = recv(socket, (char *)bytes + done, count - done, 0);
    if (received == 0 || (received < 0 && errno != EINTR)) return false;
    done += (size_t)MAX(received, 0);
  }
  return true;
}

bool message_send(int socket, const Message *message) {
  const Text *encoded = &message->encoded;
  return send_all(socket, &encoded->length, sizeof encoded->length) && send_all(socket, encoded->data, encoded->length);
}

bool message_receive(int socket, Message *message) {
  size_t length;
  if (!receive_all(socket, &length, sizeof length)) return false;
  char piece[1 << 14];
  while (length) {
    size_t count = MIN(length, sizeof piece);
    if (!receive_all(socket, piece, count)) return false;
    text_append_bytes(&message->encoded, piece, count);
    length -= count;
  }
  return true;
}

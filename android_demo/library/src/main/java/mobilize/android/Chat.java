package mobilize.android;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import mobilize.android.internal.base.Threads;
import mobilize.android.internal.chat.Session;
import org.jspecify.annotations.Nullable;

/** One conversation, from {@link Model#chat}. The library writes one reply at a time, in the order asked. */
public final class Chat {
    final Model model;
    final Session session;
    final Map<String, Tool> tools;
    /** The latest reply, which alone may add to the history. */
    private @Nullable Exchange latest;

    Chat(Model model, ChatOptions options) {
        this.model = model;
        tools = new HashMap<>(options.tools);
        var history = Message.forModel(options.history, model);
        session = new Session(model.loaded, options.settings.copy(), tools.keySet(), history);
        if (!options.settings.tools.isEmpty() && !model.info.callsTools) {
            throw new IllegalArgumentException("This model can't call tools. Offer them only if `info.callsTools`.");
        }
    }

    public CompletableFuture<Reply> send(String message, Consumer<Chunk> listener) {
        return send(message, new ReplyOptions(), listener);
    }

    public CompletableFuture<Reply> send(String message, ReplyOptions options, Consumer<Chunk> listener) {
        return send(Collections.singletonList(Message.user(message)), options, listener);
    }

    /**
     * Adds messages to the chat, and streams the reply to a listener on a background thread. A reply that is still
     * running is stopped first. A message that fails before its reply begins is left out, so the chat can go on.
     */
    public synchronized CompletableFuture<Reply> send(
            List<Message> messages, ReplyOptions options, Consumer<Chunk> listener) {
        if (messages.isEmpty()) {
            throw new IllegalArgumentException("Give `send` a message.");
        }
        stop();
        latest = new Exchange(this, options.request.copy(), listener);
        return latest.start(messages);
    }

    /** Stops the reply that is running. Its future completes with the reply so far, which the chat keeps. */
    public synchronized void stop() {
        if (latest != null) {
            latest.stopped = true;
        }
    }

    /** The messages so far, with as much of a running reply as its listener has got. */
    public List<Message> history() {
        List<Message> messages = new ArrayList<>();
        session.history().forEach(fields -> messages.add(new Message(fields, null)));
        return messages;
    }

    /** That of the latest reply, even one that ended in an error. Null until a reply has been written. */
    public synchronized @Nullable Usage usage() {
        return latest == null ? null : latest.usage;
    }

    /** The whole text that the model would read if this message were sent. */
    public CompletableFuture<String> prompt(Message message) {
        var added = Message.forModel(Collections.singletonList(message), model);
        CompletableFuture<String> text = model.submit(() -> session.prompt(added));
        return Threads.complete(new CompletableFuture<>(), () -> Threads.await(text));
    }
}

package mobilize.android;

import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import mobilize.android.internal.base.Threads;
import mobilize.android.internal.chat.Outbox;
import mobilize.android.internal.chat.Request;
import org.json.JSONException;
import org.jspecify.annotations.Nullable;

/** One reply, on a thread of its own. It has a round for each message of the model's, with tools run in between. */
final class Exchange {
    /** A small model can call a tool for ever. */
    private static final int MAX_TOOL_ROUNDS = 5;

    volatile boolean stopped;
    volatile @Nullable Usage usage;

    private final Chat chat;
    private final Request request;
    private final Consumer<Chunk> listener;
    private final CompletableFuture<Reply> result = new CompletableFuture<>();
    private final List<Chunk> chunks = new ArrayList<>();
    private Outbox outbox;
    private CompletableFuture<Usage> round;

    Exchange(Chat chat, Request request, Consumer<Chunk> listener) {
        this.chat = chat;
        this.request = request;
        this.listener = listener;
    }

    /** The first round is queued here and now, so that replies keep their order. */
    CompletableFuture<Reply> start(List<Message> messages) {
        queue(messages);
        return Threads.complete(result, this::run);
    }

    /** A future that is done was cancelled, timed out, or failed in the app's own code. */
    private boolean isStopped() {
        return stopped || result.isDone() || chat.model.closed;
    }

    private void queue(List<Message> messages) {
        var added = Message.forModel(messages, chat.model);
        Outbox own = new Outbox(this::isStopped);
        outbox = own;
        chat.session.expect(added);
        round = chat.model.submit(() -> chat.session.send(added, request, own));
        round.whenComplete((done, error) -> {
            chat.session.stopExpecting(added);
            own.end();
        });
    }

    private Reply run() throws Exception {
        for (int rounds = 0; ; rounds++) {
            boolean whole = outbox.deliver(this::pass);
            Usage last = whole ? Threads.await(round) : Threads.await(round).cancelled();
            usage = usage == null ? last : usage.followedBy(last);
            chat.session.requireSound(last, request, outbox.delivered());
            List<Chunk> calls = Reply.callsIn(outbox.delivered());
            List<Chunk> theApps = new ArrayList<>(calls);
            theApps.removeIf(call -> chat.tools.containsKey(call.text));
            if (theApps.size() == calls.size()) {
                return new Reply(chunks, theApps, usage);
            } else if (rounds == MAX_TOOL_ROUNDS && !isStopped()) {
                throw new MobilizeException(MobilizeException.Kind.BAD_REPLY,
                        "The model called tools " + MAX_TOOL_ROUNDS + " times and gave no answer.");
            }
            runTools(calls);
            synchronized (chat) { // or the next message could slip in between the check and the round
                if (isStopped() || !theApps.isEmpty()) {
                    usage = isStopped() ? usage.cancelled() : usage;
                    return new Reply(chunks, theApps, usage);
                }
                queue(Collections.emptyList());
            }
        }
    }

    /** A stop doesn't end a tool that is running, and the history gets its result. */
    private void runTools(List<Chunk> calls) throws Exception {
        for (int i = 0; i < calls.size() && !isStopped(); i++) {
            if (chat.tools.containsKey(calls.get(i).text)) {
                Message message = Message.toolResult(calls.get(i).text, resultOf(calls.get(i)));
                chat.session.resolve(outbox, i, message.fields);
                pass(new Chunk(Chunk.Kind.TOOL_RESULT, message.text));
            }
        }
    }

    private void pass(Chunk chunk) {
        chunks.add(chunk);
        listener.accept(chunk);
    }

    private String resultOf(Chunk call) throws Exception {
        try {
            return chat.tools.get(call.text).call(call.arguments());
        } catch (IllegalArgumentException | JSONException e) {
            return "Error: " + e.getMessage();
        }
    }
}

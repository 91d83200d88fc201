package mobilize.android.internal.chat;

import java.util.List;
import java.util.function.Consumer;
import mobilize.android.Chunk;

/** Ends the answer before the first stop text. Text that may begin one is held back until that is known. */
final class StopTexts implements Consumer<Chunk> {
    boolean found;
    private final List<String> stops;
    private final Consumer<Chunk> next;
    private String held = "";

    StopTexts(List<String> stops, Consumer<Chunk> next) {
        this.stops = stops;
        this.next = next;
    }

    @Override
    public void accept(Chunk chunk) {
        if (found) {
            return;
        } else if (chunk.kind != Chunk.Kind.TEXT || stops.isEmpty()) {
            flush();
            next.accept(chunk);
            return;
        }
        held += chunk.text;
        int start = 0;
        int end = Integer.MAX_VALUE; // of the stop text that ends first
        for (String stop : stops) {
            int place = held.indexOf(stop);
            if (place >= 0 && (place + stop.length() < end || (place + stop.length() == end && place < start))) {
                found = true;
                start = place;
                end = place + stop.length();
            }
        }
        while (!found && !beginsAStop(held.substring(start))) {
            start++;
        }
        String kept = found ? "" : held.substring(start);
        held = held.substring(0, start);
        flush();
        held = kept;
    }

    private boolean beginsAStop(String text) {
        return stops.stream().anyMatch(stop -> stop.startsWith(text));
    }

    void flush() {
        if (!held.isEmpty()) {
            next.accept(new Chunk(Chunk.Kind.TEXT, held));
        }
        held = "";
    }
}

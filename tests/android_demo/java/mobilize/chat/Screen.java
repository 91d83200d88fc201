package mobilize.chat;

import static org.junit.Assert.assertTrue;
import static org.robolectric.Shadows.shadowOf;

import android.graphics.Bitmap;
import android.graphics.Canvas;
import android.os.Looper;
import android.view.View;
import android.view.ViewGroup;
import android.widget.EditText;
import android.widget.Switch;
import android.widget.TextView;
import android.widget.Toolbar;
import java.io.FileOutputStream;
import java.time.Duration;
import java.util.function.Predicate;
import mobilize.support.Known;
import mobilize.chat.State.Phase;
import org.robolectric.Robolectric;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.android.controller.ActivityController;

/** The Activity, as a user's finger and eye meet it. */
final class Screen implements AutoCloseable {
    final ActivityController<ChatActivity> life = Robolectric.buildActivity(ChatActivity.class);
    final ChatController controller = ((ChatApplication) RuntimeEnvironment.getApplication()).controller();

    private final Runnable follower;
    /** The last state that the Activity has been told of. */
    private volatile State announced;

    Screen() {
        this(() -> {});
    }

    /** {@code afterChange} runs on the controller's thread, so it can hold the app in any state. */
    Screen(Runnable afterChange) {
        follower = () -> {
            announced = controller.state();
            afterChange.run();
        };
        controller.addListener(follower);
        life.setup();
        follow();
    }

    /** Listeners run in the order added, so this comes after each start of the Activity. */
    private void follow() {
        controller.removeListener(follower);
        controller.addListener(follower);
        controller.open(); // Its end is announced, whatever came before.
    }

    void rotate(String qualifiers) {
        RuntimeEnvironment.setQualifiers(qualifiers);
        life.configurationChange().visible();
        follow();
    }

    Screen ready() throws InterruptedException {
        until(state -> state.phase == Phase.READY);
        return this;
    }

    State until(Predicate<State> condition) throws InterruptedException {
        Known.waitUntil(() -> announced != null && condition.test(announced));
        settle();
        return controller.state();
    }

    void settle() {
        shadowOf(Looper.getMainLooper()).idleFor(Duration.ofMillis(400));
    }

    <T extends View> T view(int id) {
        return life.get().findViewById(id);
    }

    ViewGroup turns() {
        return (ViewGroup) this.<ViewGroup>view(R.id.transcript).getChildAt(0);
    }

    <T extends View> T last(int id) {
        return turns().getChildAt(turns().getChildCount() - 1).findViewById(id);
    }

    /** Empty if the view is hidden. */
    static String text(View view) {
        return view.isShown() ? ((TextView) view).getText().toString() : "";
    }

    void tap(View view) {
        assertTrue(view.isShown() && view.isEnabled());
        view.performClick();
        settle();
    }

    void menu(int id) {
        Toolbar toolbar = view(R.id.toolbar);
        assertTrue(toolbar.getMenu().findItem(id).isVisible());
        toolbar.getMenu().performIdentifierAction(id, 0);
        settle();
    }

    /** Returns once the answer has begun. */
    void begin(String message, boolean think) throws InterruptedException {
        int earlier = controller.state().turns.size();
        this.<EditText>view(R.id.input).setText(message);
        this.<Switch>view(R.id.think).setChecked(think);
        tap(view(R.id.action));
        until(state -> state.turns.size() > earlier
                && (state.phase == Phase.READY || !state.turns.get(earlier).answer().isEmpty()));
    }

    void send(String message, boolean think) throws InterruptedException {
        begin(message, think);
        ready();
    }

    Bitmap shoot(String name) throws Exception {
        settle();
        View window = life.get().getWindow().getDecorView();
        window.jumpDrawablesToCurrentState();
        Bitmap picture = Bitmap.createBitmap(window.getWidth(), window.getHeight(), Bitmap.Config.ARGB_8888);
        window.draw(new Canvas(picture));
        try (FileOutputStream file = new FileOutputStream(name + ".png")) {
            picture.compress(Bitmap.CompressFormat.PNG, 100, file);
        }
        return picture;
    }

    /** As the Back button does. */
    @Override
    public void close() throws InterruptedException {
        life.get().finish();
        life.pause().stop().destroy();
        until(state -> state.phase == Phase.CLOSED);
        controller.removeListener(follower);
    }
}
